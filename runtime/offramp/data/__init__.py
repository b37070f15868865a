"""Labelled images: class folders and lists."""
