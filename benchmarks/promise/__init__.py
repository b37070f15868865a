"""How often the accuracy promise is broken, over many exports whose true loss is known."""
