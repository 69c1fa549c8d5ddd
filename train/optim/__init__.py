"""Optimisers, and how ranks share them."""
