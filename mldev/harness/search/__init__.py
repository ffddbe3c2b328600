"""Many runs: sweeps, and the search for capacity."""
