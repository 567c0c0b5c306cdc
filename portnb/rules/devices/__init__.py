"""Choosing the device, and tensors that are on the wrong one."""
