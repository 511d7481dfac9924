"""The files by which a store is known, for those who need not read one."""

MANIFEST = "zarr.json"
STORE_INDEX = "splatflow_index/zarr.json"
