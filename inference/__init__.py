"""Decoding. `loop.py` is one round, between the `verifier.py` and a speculator, and `engine.py` sets both up."""
