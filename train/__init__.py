"""Training a drafter. `stage.py` puts a run together, and `trainer.py` is its loop."""
