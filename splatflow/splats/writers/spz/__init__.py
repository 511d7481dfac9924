"""Write SPZ."""
