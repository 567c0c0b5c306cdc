"""Faults that raise nothing: what a move loses, seeds, checkpoints, indices and dtypes."""
