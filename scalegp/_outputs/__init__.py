"""Several outputs at once: which of them belong together, and their joint model."""
