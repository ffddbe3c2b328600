"""What a run found: its figures and its verdicts."""
