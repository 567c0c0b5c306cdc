"""The edits that rules share. Each works out its own safety from the facts."""
