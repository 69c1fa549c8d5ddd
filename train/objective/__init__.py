"""From a packed batch to a loss."""
