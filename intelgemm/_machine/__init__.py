"""The CPU, its nodes and memory, and the threads that run on it."""
