"""A real S3 server on loopback with dummy keys: SeaweedFS, or moto's where that is absent."""

import importlib.util
import json
import os
import shutil
import sys
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pytest

from tests.support.outside import absent
from tests.support.processes import HOST, free_ports, start, stop, wait_for
from tests.support.proxy import Proxy

KEY, SECRET, BUCKET = "dummy-key-id", "dummy-secret-key", "scans"
# SeaweedFS would stall for 15 s while it adds a second volume.
WEED_SETTINGS = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}


@dataclass(frozen=True)
class Server:
    proxy: Proxy
    """Stands between splatflow and the server, to log requests and inject faults."""
    client: Any
    """A botocore client that goes straight to the server."""
    checks_keys: bool

    @property
    def environment(self):
        return environment(self.proxy.url)


def environment(url):
    """Return what sends a process to this server, and to no other source of keys or endpoints."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": urlsplit(url).hostname,
    }


@dataclass(frozen=True)
class Folder:
    """A test's own prefix in the bucket, seen without splatflow's code."""

    server: Server
    prefix: str

    def url(self, name=""):
        return f"s3://{BUCKET}/{self.prefix}{name}".rstrip("/")

    def put(self, name, data):
        """Store bytes and return their URL."""
        self.server.client.put_object(Bucket=BUCKET, Key=self.prefix + name, Body=data)
        return self.url(name)

    def get(self, name):
        return self.server.client.get_object(Bucket=BUCKET, Key=self.prefix + name)["Body"].read()

    def names(self, under=""):
        """Return the path of every object that starts with `under`."""
        pages = self.server.client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=self.prefix + under
        )
        keys = (entry["Key"] for page in pages for entry in page.get("Contents", []))
        return sorted(key.removeprefix(self.prefix) for key in keys if not key.endswith("/"))

    def open_uploads(self):
        listed = self.server.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        return [upload["Key"] for upload in listed if upload["Key"].startswith(self.prefix)]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed") and not importlib.util.find_spec("moto"):
        absent("there is no S3 server: put SeaweedFS's weed on PATH, or install moto[server]")
    with serving(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty `Folder`. This process, and those that it starts, reach it as `s3.url(name)`."""
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    s3_server.proxy.reset()
    yield Folder(s3_server, f"{uuid.uuid4().hex[:8]}/")
    s3_server.proxy.reset()
    s3fs.S3FileSystem.clear_instance_cache()


@contextmanager
def serving(folder):
    """Run a server that keeps its data in `folder`."""
    ports, weed = free_ports(8), shutil.which("weed")
    moto = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", ports[0]]
    write_keys(folder)
    command = weed_command(folder, HOST, ports) if weed else moto
    process = start(command, folder / "server.log", cwd=folder, env=os.environ | WEED_SETTINGS)
    client = client_of(f"http://{HOST}:{ports[0]}")

    def is_ready():
        assert process.poll() is None, (folder / "server.log").read_text()
        return takes_writes(client)

    try:
        wait_for(is_ready, "the S3 server")
        with Proxy(ports[0]) as proxy:
            yield Server(proxy, client, checks_keys=bool(weed))
    finally:
        stop(process)


def client_of(url):
    """It tries again, since a busy SeaweedFS can fail an upload of several chunks."""
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=url,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"total_max_attempts": 3}, proxies={}),
    )


def takes_writes(client):
    import botocore.exceptions

    try:
        if not client.list_buckets().get("Buckets"):
            client.create_bucket(Bucket=BUCKET)
        return client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return False


def write_keys(folder):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))


def weed_command(folder, host, ports):
    """Return the command that serves S3 at the first of eight ports."""
    services = ["s3.port", "s3.port.grpc"]
    services += [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    return [
        *("weed", f"-logdir={folder}", "server", "-s3", f"-dir={folder}"),
        *(f"-ip={host}", f"-ip.bind={host}", "-master.telemetry=false", "-master.peers=none"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=100MiB"),
        *("-s3.port.iceberg=0", "-s3.config=keys.json"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(f"-{name}={number}" for name, number in zip(services, ports, strict=True)),
    ]
