"""Transformations from a graph down to tile programs."""
