"""The targets that Foredraft can run."""
