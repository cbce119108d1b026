"""Training rows, and the maps between the user's units and the internal ones."""
