"""The parts that measure a run."""
