"""From the figures of tiles to the cost of views, and to findings ranked by cause."""
