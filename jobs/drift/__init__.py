"""Noticing when the data changes under a model version. See docs/drift.md."""
