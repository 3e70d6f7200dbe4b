"""A small vector language over llvmlite. It knows instruction sets, and no graphs."""
