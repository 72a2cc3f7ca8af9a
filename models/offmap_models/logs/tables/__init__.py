"""CSV, TSV, Parquet and JSON Lines."""
