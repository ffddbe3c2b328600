"""Where a job is computed."""
