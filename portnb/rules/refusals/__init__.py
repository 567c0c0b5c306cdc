"""What torch-xla refuses, and what kills the kernel."""
