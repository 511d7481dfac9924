"""The contents and subtrees of 3D Tiles."""
