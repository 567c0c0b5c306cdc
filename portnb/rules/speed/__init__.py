"""Step boundaries, host reads, recompiles and CPU fallbacks."""
