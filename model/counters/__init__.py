"""Counts, click rates and item factors: the part of the model that is arithmetic, and is learned by no gradient."""
