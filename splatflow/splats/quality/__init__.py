"""How alike two clouds look, and the best-looking file under a size limit."""
