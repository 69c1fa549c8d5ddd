"""Measuring drafters: `evaluate` in the engine, and `compare` by replay."""
