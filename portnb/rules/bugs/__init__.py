"""Real bugs in the user's code, which are explained and never fixed."""
