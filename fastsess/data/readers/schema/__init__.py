"""Detection of column roles and value formats, and the SQL that parses each column."""
