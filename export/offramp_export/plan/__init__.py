"""Which exits a model gets: the task, the candidates, their costs, and the search."""
