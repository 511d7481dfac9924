"""SOG, single and streamed."""
