"""Vectors in Redis."""
