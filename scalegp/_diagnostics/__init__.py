"""Judging a fitted model, and comparing backends."""
