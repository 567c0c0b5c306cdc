"""Looking at, and moving, the objects that live in the kernel. torch is used only if the user imported it."""
