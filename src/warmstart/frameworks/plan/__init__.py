"""A restore as plain data: its records, and the report that is read from them."""
