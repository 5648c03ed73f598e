"""Conversion of a table of events to `Sessions`."""
