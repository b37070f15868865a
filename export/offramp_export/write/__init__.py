"""From a fitted plan to files: the model folder, the packed file and the kit."""
