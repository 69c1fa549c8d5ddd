"""The data stage: prompts in, shards of the target's answers out."""
