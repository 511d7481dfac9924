"""Measure the tiles, and merge their figures by level."""
