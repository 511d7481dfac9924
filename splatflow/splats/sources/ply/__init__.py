"""Open a PLY file of any kind."""
