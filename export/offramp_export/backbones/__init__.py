"""Pretrained networks, from any source, in one form with named cuts."""
