"""Reading users' arrays and tables, and writing outputs safely."""
