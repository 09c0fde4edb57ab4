"""A real MinIO, and a proxy in front of it that delays, throttles and drops."""

import http.client
import os
import socket
import struct
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.cluster.servers import free_port, program, serving

KEY, SECRET = "KILNTESTKEY", "kiln-test-secret-0123456789"


def variables(port):
    """All that boto3 would otherwise look for elsewhere."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def client(port):
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    return boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys)


def minio_program():
    return program("minio", Path(__file__).parents[2] / ".minio/bin")


@contextmanager
def minio_server(folder):
    """Yields its port. It has the bucket `kiln`."""
    minio, port = minio_program(), free_port()
    own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_API_ODIRECT": "off"}
    own |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CI_CD": "on"}
    flags = ["--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs", "--quiet"]

    def ready():
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
            server.request("GET", "/minio/health/cluster")
            return server.getresponse().status == 200

    command = [minio, "server", folder / "data", *flags]
    with serving(command, folder / "minio.log", ready, env=os.environ | own):
        client(port).create_bucket(Bucket="kiln")
        yield port


class Proxy(ThreadingHTTPServer):
    """`fault(method, path, headers)` names what befalls a request, or gives None."""

    request_queue_size = 256

    def __init__(self, upstream, delay=0.0, bytes_a_second=None):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.delay, self.requests = upstream, delay, []
        self.fault = lambda *_: None
        self.rate, self.free_at, self.turn = bytes_a_second, 0.0, threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def carry(self, count):
        """Wait for one link that all answers share."""
        if self.rate:
            with self.turn:
                self.free_at = ends = max(self.free_at, time.monotonic()) + count / self.rate
            time.sleep(max(0, ends - time.monotonic()))

    def handle_error(self, *_):
        """A client that is killed is none of its business."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)

    def finish(self):
        self.upstream.close()
        super().finish()

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path, self.headers)
        time.sleep(self.server.delay)
        if isinstance(fault, tuple):  # with the credentials in its text, as some servers answer
            text = f"<Error><Code>{fault[1]}</Code><Message>{KEY} {SECRET}</Message></Error>"
            return self.answer(fault[0], {"Content-Length": len(text)}, text.encode())
        if fault == "reset":
            return self.reset()
        self.upstream.request(self.command, self.path, body, dict(self.headers))
        found = self.upstream.getresponse()
        data, headers = found.read(), dict(found.getheaders())
        if fault == "answer lost":
            return self.reset()
        if fault == "unconditional" and found.status == 412:
            return self.answer(200, {"ETag": '"0"', "Content-Length": 0}, b"")
        if (fault == "short range" and found.status == 206) or headers.pop("Transfer-Encoding", 0):
            data = data[: len(data) // 2] if fault == "short range" else data
            headers["Content-Length"] = len(data)
        if fault == "cut":
            data, self.close_connection = data[: len(data) // 2], True
        return self.answer(found.status, headers, data)

    do_GET = do_PUT = do_HEAD = do_DELETE = do_POST = relay

    def answer(self, status, headers, data):
        self.server.carry(len(data))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
