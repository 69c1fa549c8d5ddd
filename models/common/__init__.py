"""Utilities that know nothing of models: files, hardware, ranks and progress."""
