"""From log files as people have them to rows with the event columns."""
