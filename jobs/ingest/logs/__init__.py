"""Log files and tables as people have them, to rows of their own columns. None of it needs Spark."""
