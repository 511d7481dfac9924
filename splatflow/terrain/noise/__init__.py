"""Noise, and the worlds that are generated from it."""
