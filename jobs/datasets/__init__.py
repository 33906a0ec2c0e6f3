"""The warehouse's contents as plain Parquet, for notebooks and training sets."""
