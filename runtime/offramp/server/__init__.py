"""The HTTP server behind `offramp serve`."""
