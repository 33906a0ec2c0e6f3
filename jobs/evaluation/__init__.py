"""What a model version adds to a CatBoost ranker."""
