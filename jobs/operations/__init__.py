"""Checks, corrections and maintenance of a running deployment."""
