"""Log files to `events`, and `events` to `timelines`."""
