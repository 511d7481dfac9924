"""Terrain on the tile grids of web maps."""
