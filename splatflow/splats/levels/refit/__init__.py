"""Adjust merged splats until their pictures match those of the splats that they stand for."""
