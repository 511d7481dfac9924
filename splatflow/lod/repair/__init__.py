"""Mend a tileset's bounding volumes and geometric errors, from what its audit measured."""
