"""The working parts of the Vecchia backend. Importing them loads numba, so it is done late."""
