"""The cameras that a scan was trained from: COLMAP, nerfstudio and 3DGS."""
