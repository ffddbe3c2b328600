"""Running a scenario, on either clock."""
