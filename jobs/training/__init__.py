"""Timelines to a new model version."""
