"""Results as tables, sentences, plots and pages."""
