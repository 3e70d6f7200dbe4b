"""Checkpoints and tokenizers, read from the files that the ecosystem writes."""
