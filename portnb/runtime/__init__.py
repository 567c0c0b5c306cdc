"""Instruments statements, and swaps the code of live functions."""
