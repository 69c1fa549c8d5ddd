"""Who answers a prompt: the target here, a server, or the user's file."""
