"""The file that holds a model, a search or a checkpoint."""
