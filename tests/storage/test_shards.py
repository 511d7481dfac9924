import subprocess
import sys

# In a process of its own, since importing zarr would hide the fault.
ENCODE = """
import numpy as np
from splatflow.storage.shards import ArraySpec, encode_shard

side = (1024, 1024)
values = np.random.default_rng(0).integers(0, 999, side, np.int32)
spec = ArraySpec("height", ("y", "x"), side, "int32", side, side, "zstd")
print(len({encode_shard(spec, values) for _ in range(40)}))
"""


def test_the_main_thread_encodes_a_shard_the_same_way_every_time():
    assert subprocess.check_output([sys.executable, "-c", ENCODE], text=True).strip() == "1"
