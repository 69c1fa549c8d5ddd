"""Projected speed on hardware that is not here."""
