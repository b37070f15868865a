"""From a backbone and labelled images to a model folder."""
