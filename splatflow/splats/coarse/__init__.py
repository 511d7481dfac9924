"""Coarser values for the splats that show least."""
