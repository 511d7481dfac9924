"""Terrain from stores and files."""
