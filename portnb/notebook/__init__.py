"""The user's document: finding, reading and writing it, and putting edits into it."""
