"""Backbones at a size and precision: their slices, and the features that they give."""
