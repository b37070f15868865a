"""A backbone in FP16 or INT8."""
