"""Targets and drafters, the layers that they share, and their files."""
