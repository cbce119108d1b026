"""Vecchia's nearest-neighbour GP."""
