"""What `auto` under `decode` chooses, from timed passes, the drafter's profile and one cost model."""
