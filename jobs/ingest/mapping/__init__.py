"""The Spark side of `ingest`: from a source's own columns to the event columns."""
