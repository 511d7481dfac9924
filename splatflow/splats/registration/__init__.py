"""Registration: find the similarity that lays one scan on another, or refuse to."""
