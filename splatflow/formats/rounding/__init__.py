"""What SOG and SPZ share in choosing the codes that stand for a splat."""
