"""Generated training notebooks, each run on the CPU and ported to XLA, with the results compared."""
