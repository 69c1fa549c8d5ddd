"""The speculator behind a socket, shared by many verifiers."""
