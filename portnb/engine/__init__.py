"""Runs a cell: consults the rules, applies their fixes to source and live objects, and goes on."""
