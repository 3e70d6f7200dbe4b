"""Loaded programs, and the threads and memory that they run with."""
