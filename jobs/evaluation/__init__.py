"""What a model's prediction adds to a CatBoost ranker: the paper's equation 6. See docs/evaluation.md."""
