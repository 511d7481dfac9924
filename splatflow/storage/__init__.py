"""Files and folders on disk, object storage and HTTP, and the zarr store."""
