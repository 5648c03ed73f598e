"""Parsers behind `read_sessions`, `read_attributes` and `read_item_ids`. DuckDB is imported only to read a table."""
