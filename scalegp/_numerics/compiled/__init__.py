"""Loops that numba compiles. Importing one loads numba, so callers ask `builds` first."""
