"""Tensors, symbolic lengths and graphs; their NumPy interpreter, text form and saved form."""
