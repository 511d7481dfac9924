"""What every package shares: errors, argument checks, records, sizes and kernel compiling."""
