"""Drawing from arrays. These modules import Matplotlib, so callers import them late."""
