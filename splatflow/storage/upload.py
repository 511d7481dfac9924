"""An S3 multipart upload whose parts any worker can send."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.storage.address import Address, Stat, explain
from splatflow.storage.connection import filesystem, retried, stat_object

# So that a bucket can serve a scene. Not `mimetypes`, whose answers differ between machines.
_CONTENT_TYPES = {
    "glb": "model/gltf-binary",
    "html": "text/html; charset=utf-8",
    "json": "application/json",
    "png": "image/png",
    "tif": "image/tiff",
    "tiff": "image/tiff",
    "webp": "image/webp",
}


@dataclass(frozen=True)
class Upload:
    target: Address
    id: str

    @classmethod
    def begin(cls, target: Address) -> "Upload":
        # A try whose answer was lost leaves an upload that nobody knows of.
        cls.abort_all(target)
        begun = _call(target, "create_multipart_upload", **content_type(target))
        return cls(target, begun["UploadId"])

    @classmethod
    def open_ids(cls, target: Address) -> list[str]:
        return [
            upload.id for upload in cls._starting_with(target) if upload.target.url == target.url
        ]

    @classmethod
    def abort_under(cls, folder: Address) -> None:
        for upload in cls._starting_with(folder):
            if upload.target.url.startswith(f"{folder.url}/"):
                upload.abort()

    @classmethod
    def _starting_with(cls, start: Address) -> list["Upload"]:
        key, uploads = bucket_and_key(start)["Key"], []
        after: dict[str, str] = {}
        with suppress(SplatflowError):  # Listing is a permission of its own.
            while True:
                page = _call(start, "list_multipart_uploads", Prefix=key, **after)
                uploads += [
                    cls(Address(start.url + entry["Key"].removeprefix(key)), entry["UploadId"])
                    for entry in page.get("Uploads", [])
                    if entry["Key"].startswith(key)
                ]
                following = {n: page.get(f"Next{n}", "") for n in ("KeyMarker", "UploadIdMarker")}
                if not page.get("IsTruncated") or following == after:
                    break
                after = following
        return uploads

    @classmethod
    def abort_all(cls, target: Address) -> None:
        for upload_id in cls.open_ids(target):
            cls(target, upload_id).abort()

    def send(self, number: int, data: bytes | bytearray) -> str:
        """Upload part `number`, counted from 1, and return its tag."""
        sent = _call(self.target, "upload_part", UploadId=self.id, PartNumber=number, Body=data)
        return str(sent["ETag"])

    def complete(self, tags: list[str], size: int) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
        before = _stat(self.target)
        try:
            request = {"UploadId": self.id, "MultipartUpload": {"Parts": parts}}
            _call(self.target, "complete_multipart_upload", **request)
        except SplatflowError:
            # A try whose answer was lost may have completed it.
            after = _stat(self.target)
            if after is None or after == before or after.size != size:
                raise
        self.abort_all(self.target)

    def abort(self) -> None:
        with suppress(SplatflowError):
            _call(self.target, "abort_multipart_upload", UploadId=self.id)


def _stat(target: Address) -> Stat | None:
    with suppress(OSError):
        return stat_object(target)
    return None


def content_type(target: Address) -> dict[str, str]:
    ending = target.name.lower().rpartition(".")[2]
    return {"ContentType": _CONTENT_TYPES.get(ending, "application/octet-stream")}


def bucket_and_key(target: Address) -> dict[str, str]:
    bucket, _, key = target.url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _call(target: Address, method: str, **arguments: Any) -> Any:
    address = bucket_and_key(target)
    if "Prefix" in arguments:
        del address["Key"]
    system = filesystem(target)
    try:
        return retried(lambda: system.call_s3(method, **address, **arguments))
    except OSError as error:
        raise explain(error, f"upload {target}") from None
