"""What to run: a load test as data, and the files that it is read from."""
