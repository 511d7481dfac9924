"""The terrain formats of web maps."""
