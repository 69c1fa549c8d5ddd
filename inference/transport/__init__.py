"""The speculator in a process of its own, on the same machine."""
