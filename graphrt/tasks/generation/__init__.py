"""A decoder at work: its cache, the choice of each token, and the text that they make."""
