"""Which model versions are served, and how they reach the ranker."""
