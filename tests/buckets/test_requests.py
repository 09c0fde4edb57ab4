"""A server that refuses, throttles and drops."""

import itertools
import random
import traceback

import pytest
from botocore.response import StreamingBody
from urllib3.exceptions import SSLError

from tensorkiln import Cache, KilnError
from tests.buckets.servers import KEY, SECRET, variables
from tests.cluster.servers import free_port
from tests.store.toy import contents, flip_bit, place_of, tensor_of

ROWS = {f"r{n}": f"row {n}" for n in range(7)}
FAULTS = [(503, "SlowDown"), (500, "InternalError"), (429, "TooManyRequests")]
FAULTS += [(400, "ThrottlingException"), "reset", "cut", "short range", "answer lost"]


def test_passing_faults_change_nothing(toy, proxy, s3):
    chance, kinds = random.Random(0), itertools.cycle(FAULTS)
    proxy.fault = lambda *_: next(kinds) if chance.random() < 0.2 else None
    toy.update(ROWS)
    assert sorted(toy.encoded) == sorted(ROWS.values())
    toy.update(rows := {"r1": "an edit", "r2": "row 2"})
    toy.gc()
    toy.assert_holds(rows)
    assert not s3.list_multipart_uploads(Bucket="kiln").get("Uploads")
    stored = b"".join(data for data, _ in contents(toy.root).values())
    assert KEY.encode() not in stored
    assert SECRET.encode() not in stored


@pytest.mark.parametrize("fault", FAULTS[:-1])
def test_a_fault_that_stays_ends_after_a_bound(toy, proxy, fault):
    toy.update(ROWS)
    cache = Cache(toy.root)
    cache.get("r0")
    proxy.fault, proxy.requests[:] = lambda *_: fault, []
    with pytest.raises(KilnError, match="after 10 tries"):
        cache.get("r0")
    assert len(proxy.requests) == 10


def test_a_tls_fault_within_a_body_is_tried_again(toy, monkeypatch):
    toy.update(ROWS)
    cache, read, faults = Cache(toy.root), StreamingBody.read, [SSLError("bad record mac")]

    def failing_once(*arguments, **options):
        if faults:
            raise faults.pop()
        return read(*arguments, **options)

    monkeypatch.setattr(StreamingBody, "read", failing_once)
    assert cache.get("r0").equal(tensor_of("one", ROWS["r0"]))
    assert not faults


def test_each_refusal_has_its_own_words_and_no_credential(toy, proxy, cli, monkeypatch):
    def said(url=toy.root, status=2):
        with pytest.raises(KilnError) as raised:
            Cache(url)
        text = cli("cache", "info", url, status=status).err
        whole = text + "".join(traceback.format_exception(raised.value))
        assert KEY not in whole
        assert SECRET not in whole
        return text

    assert "no such bucket" in said("s3://absent/cache")
    assert "starts with the bucket's name" in said("s3:" + f"//{KEY}:{SECRET}@kiln/cache")
    for code, words in {"AccessDenied": "no permission", "ExpiredToken": "have expired"}.items():
        proxy.fault = lambda *_, code=code: (403, code)
        assert words in said()
    proxy.fault = lambda *_: None
    assert "is a URL" in said(f"https://127.0.0.1/kiln?X-Amz-Signature={SECRET}")
    for name, value, words in (
        ("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z", "have expired"),
        ("AWS_SESSION_TOKEN", f"{SECRET}\n", "has a line break"),
    ):
        monkeypatch.setenv(name, value)
        assert words in said()
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "x")
    assert "does not accept the AWS credentials" in said()
    for name, value in variables(free_port()).items():
        monkeypatch.setenv(name, value)
    assert "no connection to 127.0.0.1" in said(status=1)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no AWS credentials were found" in said()


def test_a_reader_without_write_access_is_told_of_damage(toy, proxy, cli):
    toy.update(ROWS)
    flip_bit(*place_of(toy.root, "r3"))
    proxy.fault = lambda method, *_: (403, "AccessDenied") if method == "PUT" else None
    assert f"cache repair {toy.root}" in cli("cache", "verify", toy.root, status=1).err


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_server_that_ignores_a_condition_is_refused(toy, proxy, header):
    proxy.fault = lambda _, __, headers: "unconditional" if header in headers else None
    with pytest.raises(KilnError, match="ignores conditional writes"):
        toy.update(ROWS)
    assert not contents(toy.root)


def test_the_requests_of_an_idle_run_do_not_grow_with_the_cache(toy, proxy):
    counts = []
    for size in (4, 60):
        toy.update(rows := {f"r{n}": f"row {n}" for n in range(size)})
        proxy.requests.clear()
        assert toy.update(rows)["encoded"] == 0
        counts.append(len(proxy.requests))
    assert counts[0] == counts[1]
