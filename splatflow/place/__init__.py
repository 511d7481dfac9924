"""Where data lies: its frame, coordinate reference systems, and the globe."""
