"""Random models of each operator, for comparison with the reference runtimes."""
