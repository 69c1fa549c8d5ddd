"""The drafter's side of a round. `interface.py` is what the loop sees, and `runner.py` what a drafter must do."""
