"""The warm-up pass: step order, buffer lifetimes and arena offsets, fixed before anything runs."""
