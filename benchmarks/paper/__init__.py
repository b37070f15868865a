"""The tables and figures of Savchenko (2020), measured again. `make paper` runs it."""
