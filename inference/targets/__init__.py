"""The implementations of `Target`, from the fastest to the most general."""
