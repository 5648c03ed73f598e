"""Conversion of tables, mappings and tuples to `Attributes`."""
