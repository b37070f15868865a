"""From a backbone and labelled images to a model folder."""

from offramp.extras import needs_extra

with needs_extra("export"):
    from offramp_export.options import Options
    from offramp_export.pipeline import export

__all__ = ["Options", "export"]
