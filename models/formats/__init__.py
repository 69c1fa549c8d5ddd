"""Models on disk: our checkpoints, other programs' drafters, and exports."""
