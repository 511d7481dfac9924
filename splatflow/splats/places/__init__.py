"""Coordinate reference systems, and the way of a point between two."""
