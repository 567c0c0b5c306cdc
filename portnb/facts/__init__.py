"""The one answer to each question about the user's program. See docs/internals.md."""
