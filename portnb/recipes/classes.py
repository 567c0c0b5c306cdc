"""Tests of a layer's class that see through the subclasses which fixes put in."""


def original_type(value: object, *stand_ins: str) -> type | None:
    """`type(value)`, or torch's own class where one of these subclasses stands in for it."""
    return type(value).__base__ if type(value).__name__ in stand_ins else type(value)
