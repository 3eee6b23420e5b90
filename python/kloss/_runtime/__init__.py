"""Calls the compiled library: its contexts, the memory that it reads and writes, and its errors."""
