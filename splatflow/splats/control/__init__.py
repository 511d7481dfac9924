"""Place a scan on the map by control points."""
