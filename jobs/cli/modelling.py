"""Commands that train a model and put it to use."""
