"""Commands for running it day to day."""
