"""A target that runs on several devices at once, with a process on each."""
