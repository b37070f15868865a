"""Every way into Offramp, timed beside its best peer. `make bench` runs it."""
