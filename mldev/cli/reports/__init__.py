"""How `mldev load` and `mldev plan` show their results: as text, CSV and HTML."""
