"""Libraries that manage the device themselves."""
