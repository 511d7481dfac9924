"""Spark's `.rad`: a tree of splats, in chunks that a viewer fetches as it needs them."""
