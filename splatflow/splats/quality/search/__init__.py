"""The best-looking file under a size limit, or the smallest that reaches a score."""
