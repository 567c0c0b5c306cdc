"""Formulas that fixes paste into a notebook. Each stands alone, so that the notebook never imports portnb."""
