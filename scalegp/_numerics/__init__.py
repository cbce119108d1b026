"""Factorisations, optimisers and searches. Nothing here knows about kernels or rows."""
