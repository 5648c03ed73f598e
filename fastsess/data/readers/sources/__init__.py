"""Files, archives and data frames, exposed as one DuckDB view."""
