"""`serve`: scoring and recording over HTTP, for a ranker in any language. See docs/serving.md."""
