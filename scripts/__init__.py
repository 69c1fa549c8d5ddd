"""Foredraft: train, measure and export drafters for asynchronous speculative decoding."""
