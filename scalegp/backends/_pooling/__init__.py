"""Pooling: rows at one place stand as their mean, for any backend that keeps its rows."""
