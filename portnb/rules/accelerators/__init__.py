"""Code from other accelerators, and their limits."""
