"""Users' files, folders and hub data sets, as conversations."""
