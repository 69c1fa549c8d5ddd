"""Conversations as the tokens that a target sees in serving."""
