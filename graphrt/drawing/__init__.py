"""Boxes and arrows, as DOT or as a page. It is handed plain text, and knows no graphs."""
