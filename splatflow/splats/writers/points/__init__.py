"""Outputs with a row for each splat, for surveyors and spreadsheets: LAS, LAZ and CSV."""
