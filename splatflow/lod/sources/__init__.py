"""Read the hierarchy of an asset as a table of tiles."""
