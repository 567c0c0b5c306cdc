"""Sparse tensors, of which XLA has none."""
