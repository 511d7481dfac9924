"""The change between two scans: one surface minus the other, and the volumes between them."""
