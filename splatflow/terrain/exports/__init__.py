"""One module per terrain format."""
