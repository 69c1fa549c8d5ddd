"""The memory and disk that a run would take."""
