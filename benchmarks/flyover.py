"""`terrain --view` of a fluvial world 2^20 wide: the first picture, the slowest tile, and memory.

Linux only. A first run of the server, which is not counted, compiles the kernels.
"""

import http.client
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from harness import SPLATFLOW, byte_compile, parser, report

TOP, TILES_A_LEVEL, BUDGET_MB, AT_ONCE = 12, 24, 512, 4
COMMAND = f"terrain --view --no-browser --size {2**20} --kind fluvial --seed 7 --land-fraction 0.9"
# What the page asks for to fill a screen 1,080 pixels high.
FIRST_TILES = [f"{TOP}/0/0", *(f"{TOP - 2}/{n % 4}/{n // 4}" for n in range(16))]


@contextmanager
def server():
    command = [*SPLATFLOW, *COMMAND.split(), "--memory", f"{BUDGET_MB}MB"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, partial(fetch, urlsplit(process.stdout.readline().strip()).netloc)
        finally:
            process.terminate()


def fetch(address, name):
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", f"/scene/{name}")
        answer = connection.getresponse()
        assert answer.status == 200, name
        answer.read()


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def random_tiles(count):
    return [
        f"{level}/{random.randrange(2 ** (TOP - level))}/{random.randrange(2 ** (TOP - level))}"
        for level in range(TOP + 1)
        for _ in range(count)
    ]


def main():
    parser(__doc__).parse_args()
    byte_compile()
    random.seed(0)
    with server() as (_, get):
        for name in random_tiles(1):
            get(name)
    started = time.perf_counter()
    with server() as (process, get), ThreadPoolExecutor(AT_ONCE) as browser:
        for what, names in (("first picture", FIRST_TILES[:1]), ("whole first view", FIRST_TILES)):
            list(browser.map(get, names))
            seconds, detail = time.perf_counter() - started, f"{cpu_seconds(process):.2f} CPU s"
            report(f"Seconds to the {what}", seconds, at_most=3, detail=detail)
        walls, cpus = {}, {}
        for name in dict.fromkeys(random_tiles(TILES_A_LEVEL)):
            wall, cpu = time.perf_counter(), cpu_seconds(process)
            get(name)
            walls[name], cpus[name] = time.perf_counter() - wall, cpu_seconds(process) - cpu
        for what, costs in (("Seconds", walls), ("CPU seconds", cpus)):
            slowest, median = max(costs, key=costs.get), sorted(costs.values())[len(costs) // 2]
            detail = f"{slowest}; the median of {len(costs)} is {median:.3f}"
            report(f"{what} for the slowest tile", costs[slowest], at_most=0.2, detail=detail)
        list(browser.map(get, random_tiles(TILES_A_LEVEL // 3)))  # with the cache full
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak_kib = int(status.partition("VmHWM:")[2].split()[0])
        report("Peak MB", peak_kib * 1024 / 1e6, at_most=BUDGET_MB)


if __name__ == "__main__":
    main()
