"""Commands that take logs to Redis."""
