"""Fewer splats that draw the same picture: decimation, and the levels of a streamed scene."""
