"""Measurements of Offramp beside its peers; docs/benchmarks.md has the commands."""
