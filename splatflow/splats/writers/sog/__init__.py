"""Write one SOG."""
