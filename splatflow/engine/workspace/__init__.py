"""A run's scratch, journal, claim and commit."""
