"""Heads, threshold rules, plan search and evaluation."""
