"""Formulas that fixes paste into a notebook. Each stands alone, so that the notebook never imports portnb.

A module whose name users also give to variables, such as `gc`, `copy` or `xm`, is imported where it is used.
"""
