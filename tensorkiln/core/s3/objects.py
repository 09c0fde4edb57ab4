"""The few things that we do to objects. No upload has parts, so none is ever left unfinished."""

import base64
import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import closing
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO, NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.core.s3.client import RefusedError, ShortBodyError, request
from tensorkiln.core.wording import readable_bytes

MAX_OBJECT_BYTES = 5 << 30


class Facts(NamedTuple):
    size: int
    written_ns: int
    etag: str
    age: float = 0.0
    """In seconds, by the server's own clock. Only `head` gives it."""


def head(url: str, tries: int = 5) -> Facts | None:
    try:
        found = request(url, lambda s3, bucket, key: s3.head_object(Bucket=bucket, Key=key))
    except FileNotFoundError:
        return None
    except RefusedError:  # this answer has no body, and so no reason
        try:
            read(url, 0, 1)
        except FileNotFoundError:
            return None
        if tries > 1:  # it can be read, so the refusal was throttling
            return head(url, tries - 1)
        raise
    now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
    return _facts(found, "ContentLength")._replace(
        age=(now - found["LastModified"]).total_seconds()
    )


def get(url: str) -> tuple[bytes, str]:
    """Its content and its ETag."""

    def send(s3: Any, bucket: str, key: str) -> tuple[bytes, str]:
        found = s3.get_object(Bucket=bucket, Key=key)
        with closing(found["Body"]) as body:
            return body.read(), found["ETag"]

    return request(url, send)


def read(url: str, offset: int, count: int, etag: str | None = None) -> bytes:
    """Fewer bytes only where the object ends."""

    def send(s3: Any, bucket: str, key: str) -> bytes:
        wanted = {"Range": f"bytes={offset}-{offset + count - 1}"}
        found = s3.get_object(
            Bucket=bucket, Key=key, **wanted, **({"IfMatch": etag} if etag else {})
        )
        with closing(found["Body"]) as body:
            if "ContentRange" not in found and (offset or found["ContentLength"] > count):
                raise InputError(f"{url}: the server ignores ranges. Use a store that has them.")
            size = int(found.get("ContentRange", str(found["ContentLength"])).rpartition("/")[2])
            data: bytes = body.read()
        if len(data) != min(count, size - offset):
            raise ShortBodyError
        return data

    try:
        return request(url, send) if count else b""
    except RefusedError as error:
        if error.code != "InvalidRange":
            raise
        return b""


def put(
    url: str, body: bytes | BinaryIO, before: Callable[[], object] = lambda: None, **conditions: str
) -> str:
    """Returns the ETag. `before` runs ahead of each try."""
    file = io.BytesIO(body) if isinstance(body, bytes) else body
    if file.seek(0, io.SEEK_END) > MAX_OBJECT_BYTES:
        raise InputError(
            f"{url} would be past the limit of {readable_bytes(MAX_OBJECT_BYTES)} for one object. "
            "For a release lower --max-shard-size, and for index.json give --skip-index."
        )
    file.seek(0)
    digest = hashlib.md5(usedforsecurity=False)
    while chunk := file.read(4 << 20):
        digest.update(chunk)
    checked = {"ContentMD5": base64.b64encode(digest.digest()).decode()}

    def send(s3: Any, bucket: str, key: str) -> str:
        before()
        file.seek(0)
        answer = s3.put_object(Bucket=bucket, Key=key, Body=file, **checked, **conditions)
        return str(answer["ETag"])

    return request(url, send)


def copy(source: str, url: str) -> None:
    """Within one bucket, on the server."""
    origin = dict(zip(("Bucket", "Key"), source.removeprefix("s3://").split("/", 1), strict=True))
    request(url, lambda s3, bucket, key: s3.copy_object(Bucket=bucket, Key=key, CopySource=origin))


def delete(url: str, before: Callable[[], object] = lambda: None) -> None:
    request(url, lambda s3, bucket, key: (before(), s3.delete_object(Bucket=bucket, Key=key)))


def listing(prefix: str, *, deep: bool = False) -> Iterator[tuple[str, Facts]]:
    """The names below a prefix that ends in a slash. Unless `deep`, a subfolder's ends in one."""
    options: dict[str, str] = {} if deep else {"Delimiter": "/"}
    start = len(prefix.removeprefix("s3://").partition("/")[2])
    while True:
        page = request(
            prefix, lambda s3, bucket, key: s3.list_objects_v2(Bucket=bucket, Prefix=key, **options)
        )
        for entry in page.get("Contents", ()):
            if not entry["Key"].endswith("/"):  # a console's stand-in for a folder
                yield entry["Key"][start:], _facts(entry, "Size")
        for entry in page.get("CommonPrefixes", ()):
            yield entry["Prefix"][start:], Facts(0, 0, "")
        if not page.get("IsTruncated"):
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def _facts(found: dict[str, Any], size: str) -> Facts:
    return Facts(
        found[size], round(found["LastModified"].timestamp() * 1000) * 10**6, found["ETag"]
    )
