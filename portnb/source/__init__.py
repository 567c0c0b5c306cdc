"""Reading and editing notebook source: positions, names, span edits and diffs. Nothing here runs code."""
