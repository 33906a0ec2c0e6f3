"""Running a trained model: vectors in batch, predictions for logged impressions, and the ranker's `Scorer`."""
