"""KISS-GP: the function is interpolated from its values on a grid."""
