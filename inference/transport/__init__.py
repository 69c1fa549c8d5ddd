"""Where the speculator runs, and the way to a process of its own on the same machine."""
