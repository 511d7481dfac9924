"""A cloud or a tileset in a browser: the pages, and the server behind `view`."""
