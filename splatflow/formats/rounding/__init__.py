"""What formats share in choosing the codes that stand for a splat."""
