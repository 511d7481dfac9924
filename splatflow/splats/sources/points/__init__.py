"""Point clouds and tables as inputs: LAS, LAZ and CSV."""
