"""An audit as text, JSON and HTML."""
