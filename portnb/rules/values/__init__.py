"""Where XLA computes something else than the CPU, and raises nothing."""
