"""Tools for testing apps and backends."""
