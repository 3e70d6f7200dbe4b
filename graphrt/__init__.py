"""graphrt."""
