"""Steps to LLVM IR to object code: the kernel templates, and the loop that runs them."""
