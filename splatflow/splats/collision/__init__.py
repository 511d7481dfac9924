"""Collision data: the space in which a walker can move, as voxels and as a mesh."""
