"""A terrain in the browser: tiles of heights on demand, and the page that asks for them."""
