import pytest

from tensorkiln.core.files.paths import any_path
from tensorkiln.core.s3 import client as requests
from tests.buckets.servers import Proxy, client, variables
from tests.store.toy import Toy


@pytest.fixture
def proxy(bucket, minio, monkeypatch):
    """Every request of the product goes through it."""
    monkeypatch.setattr(requests, "_LONGEST_WAIT_SECONDS", 0.01)
    with Proxy(minio) as server:
        for name, value in variables(server.server_port).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def toy(bucket):
    return Toy(any_path(f"{bucket}/cache"))


@pytest.fixture
def s3(minio):
    """A client of the test's own, which does not pass the proxy."""
    return client(minio)


@pytest.fixture
def put(bucket, s3):
    def upload(name, content):
        s3.put_object(
            Bucket="kiln", Key=f"{bucket}/{name}".removeprefix("s3://kiln/"), Body=content
        )
        return f"{bucket}/{name}"

    return upload
