"""The TPU runtime: its memory, its chips and its one owner."""
