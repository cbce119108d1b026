"""Factorisations, memory limits and optimisers. Nothing here knows about kernels or rows."""
