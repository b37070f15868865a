"""The model folder: its files, their metadata, and their checks."""
