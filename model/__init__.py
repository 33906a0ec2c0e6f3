"""Histories, and the model that reads them."""
