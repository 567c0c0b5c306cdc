"""Runs a whole notebook with its long loops cut and its writes contained, and compares two such runs."""
