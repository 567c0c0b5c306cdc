"""Code written for an older torch-xla."""
