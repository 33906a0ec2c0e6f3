"""The tables and models."""
