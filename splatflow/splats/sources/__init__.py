"""One reader per format. Each opens a location as a lazy cloud."""
