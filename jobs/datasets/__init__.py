"""The warehouse's contents, and predictions, as plain Parquet, for notebooks and training sets."""
