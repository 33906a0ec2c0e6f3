"""Timelines to vectors, and vectors to Redis."""
