"""Land cut by running water."""
