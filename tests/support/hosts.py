"""Several hosts on one Linux machine. Each has its own network namespace and its own disk."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import s3
from tests.support.outside import ROOT
from tests.support.processes import free_ports, start, wait_for

WORKERS = ("worker1", "worker2", "worker3")
_NAMES = ("client", "scheduler", "storage", *WORKERS)
_S3_PORT = 8333


def can_be_made():
    tools = all(map(shutil.which, ("ip", "nft", "weed")))
    return tools and subprocess.run(["unshare", "--net", "true"], check=False).returncode == 0


def address(name):
    return f"10.77.0.{_NAMES.index(name) + 1}"


SCHEDULER = f"tcp://{address('scheduler')}:8786"
ENVIRONMENT = s3.environment(f"http://{address('storage')}:{_S3_PORT}")


def worker_address(name):
    return f"tcp://{address(name)}:9000"


@dataclass(frozen=True)
class Hosts:
    """It holds no process or socket, so another process can use it too."""

    folder: Path
    environment: dict = field(default_factory=dict)
    memory: str = "2GB"
    tag: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    def run(self, name, command):
        inside = ["ip", "netns", "exec", self._space(name), "sh", "-ec", command]
        return subprocess.run(inside, check=True, capture_output=True, text=True).stdout

    def start(self, name, command):
        """Start a program that sees its host's disk in place of `folder`, which holds them all."""
        mount = 'mount --bind "$1/$2" "$1"; cd "$1"; shift 2; exec "$@"'
        inside = ["ip", "netns", "exec", self._space(name), "sh", "-ec", mount, "sh", self.folder]
        own = {"TMPDIR": self.folder, "HOME": self.folder, "PYTHONPATH": ROOT, "HOST_NAME": name}
        settings = {**os.environ, **s3.WEED_SETTINGS, **ENVIRONMENT, **self.environment, **own}
        return start([*inside, name, *command], self.folder / f"{name}.log", env=settings)

    def enter(self, name):
        """Move this thread, and those that it starts, to a host's network."""
        with open(f"/run/netns/{self._space(name)}") as space:
            assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0

    def on_client(self, function, *args):
        with ThreadPoolExecutor(1, initializer=self.enter, initargs=["client"]) as pool:
            return pool.submit(function, *args).result()

    def processes(self, name):
        listed = subprocess.check_output(["ip", "netns", "pids", self._space(name)])
        return [int(number) for number in listed.split()]

    def power_off(self, name):
        for process in self.processes(name):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        wait_for(lambda: not self.processes(name), f"{name} to stop")

    def boot_worker(self, name):
        self.power_off(name)
        self.mend(name)
        flags = ["--nthreads", 1, "--memory-limit", self.memory, "--worker-port", 9000]
        self._start_dask(name, "worker", SCHEDULER, "--no-nanny", *flags)

    def cut(self, name):
        self.run(name, CUT)

    def mend(self, name):
        self.run(name, "nft flush ruleset")

    def delay(self, name, milliseconds):
        """Put a wire with this round trip between a host and the rest."""
        self.power_off("switch")
        self.run(
            "switch",
            f"""ip link add wire type bridge || true
            for tap in near far; do ip link del $tap || true; ip tuntap add $tap mode tap; done
            ip link set {name} master wire; ip link set near master wire; ip link set far master net
            for link in wire near far; do ip link set $link up; done""",
        )
        hub = f"hub-{uuid.uuid4().hex[:8]}"
        self.start("switch", ["sh", "-c", f"sleep infinity | vde_switch --hub -t near -s {hub}"])
        wait_for((self.folder / "switch" / hub / "ctl").exists, "the hub")
        wire = f"sleep infinity | wirefilter -v $PWD/{hub}:tap://far -d {milliseconds / 2}"
        self.start("switch", ["sh", "-c", wire])

    def bytes_moved(self, name):
        return sum(map(int, self.run(name, "cat /sys/class/net/eth0/statistics/?x_bytes").split()))

    def _space(self, name):
        return f"splatflow-{self.tag}-{name}"

    def _start_dask(self, name, *arguments):
        at = address(name)
        bound = ["--host", at, "--no-dashboard", "--dashboard-address", f"{at}:0"]
        self.start(name, [sys.executable, "-m", "dask", *arguments, *bound])

    def _make(self, name):
        (self.folder / name).mkdir()
        subprocess.run(["ip", "netns", "add", self._space(name)], check=True)
        if name == "switch":
            self.run(name, "ip link add net type bridge; ip link set net up")
            return
        cable = f"ip link add {name} type veth peer name eth0 netns {self._space(name)}"
        self.run("switch", f"{cable}; ip link set {name} master net up")
        self.run(name, f"ip address add {address(name)}/24 dev eth0")
        self.run(name, "ip link set eth0 up; ip link set lo up")


# Drops every packet, so that nobody is told, as when a cable is pulled.
CUT = "nft 'table ip cut {%s}'" % "".join(  # noqa: UP031
    f"chain {way} {{ type filter hook {way} priority 0; policy drop; }}; "
    for way in ("input", "output")
)


@contextmanager
def network(folder, **options):
    """Run SeaweedFS, a scheduler and three workers. Yields `Hosts` and a client of the storage."""
    hosts, made = Hosts(folder, **options), []
    try:
        for name in ("switch", *_NAMES):
            made.append(name)
            hosts._make(name)
        s3.write_keys(folder / "storage")
        # It names sockets in /tmp after its inner ports, so two runs must not have the same.
        ports = [_S3_PORT, *free_ports(7)]
        hosts.start("storage", s3.weed_command(folder, address("storage"), ports))
        hosts._start_dask("scheduler", "scheduler")
        for name in WORKERS:
            hosts.boot_worker(name)
        storage = s3.client_of(ENVIRONMENT["AWS_ENDPOINT_URL"])
        hosts.on_client(wait_for, lambda: s3.takes_writes(storage), "the S3 server")
        yield hosts, storage
    finally:
        for name in made:
            hosts.power_off(name)
            subprocess.run(["ip", "netns", "del", hosts._space(name)], check=False)
