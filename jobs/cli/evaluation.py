"""Commands that make up logs, and measure what a model adds."""
