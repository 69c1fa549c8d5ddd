"""Where prompts come from, for training and for evaluation."""
