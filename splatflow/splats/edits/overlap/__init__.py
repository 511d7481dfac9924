"""Trim overlapping survey blocks, so that each place keeps the splats of one."""
