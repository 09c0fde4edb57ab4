"""One request: its retries, and its errors in words.

No message repeats the server's text or keeps boto3's error, since both may quote a credential.
"""

import os
import random
import re
import time
from collections.abc import Callable
from threading import Lock
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tensorkiln.core.errors import InputError, KilnError

T = TypeVar("T")

CONNECTIONS = 32
_ATTEMPTS, _FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 10, 0.05, 5.0
_PASSING = {"RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict"}
# Some servers throttle with status 400.
_THROTTLED = re.compile("Throttl|SlowDown|TooManyRequests|(Request|Bandwidth)LimitExceeded")
_EXPIRED = "the AWS credentials have expired. Log in again, as with `aws sso login`"
_REFUSED = (
    "the server does not accept the AWS credentials. Check the key, its secret and the region"
)
_NO_PERMISSION = (
    "the AWS credentials have no permission for this. Reading needs s3:GetObject and "
    "s3:ListBucket, and writing also s3:PutObject and s3:DeleteObject"
)
_PROBLEMS = {
    "NoSuchBucket": "there is no such bucket. Create it, or check its name and AWS_ENDPOINT_URL",
    "InvalidBucketName": "that is not a valid name for a bucket. Check it",
    **dict.fromkeys(["AccessDenied", "AllAccessDisabled"], _NO_PERMISSION),
    **dict.fromkeys(["ExpiredToken", "TokenRefreshRequired", "RequestExpired"], _EXPIRED),
    **dict.fromkeys(["InvalidAccessKeyId", "SignatureDoesNotMatch"], _REFUSED),
    **dict.fromkeys(["InvalidToken", "InvalidTokenId", "AuthorizationHeaderMalformed"], _REFUSED),
    "RequestTimeTooSkewed": "this machine's clock is too far from the server's. Set it",
}

_clients: dict[object, Any] = {}
_making = Lock()


class ConditionError(Exception):
    """The object is not as `If-Match` or `If-None-Match` asked."""


class ShortBodyError(Exception):
    """An answer ended early. It is worth another try."""


class RefusedError(InputError):
    """`code` is the server's."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


def request(url: str, send: Callable[[Any, str, str], T]) -> T:
    """`send` gets the client, the bucket and the key. It is called again after a passing fault."""
    from botocore import exceptions
    from urllib3.exceptions import SSLError  # botocore lets it through while a body is read

    bucket, _, key = url.removeprefix("s3://").partition("/")
    attempts = os.environ.get("AWS_MAX_ATTEMPTS", "")
    most = max(1, int(attempts)) if attempts.isdigit() else _ATTEMPTS
    for attempt in range(most):
        if attempt:
            longest = min(_LONGEST_WAIT_SECONDS, _FIRST_WAIT_SECONDS * 2**attempt)
            time.sleep(longest * random.SystemRandom().uniform(0.5, 1))
        try:
            return send(_client(), bucket, key)
        except exceptions.ClientError as error:
            fault: Exception | str = _of_answer(url, error.response)
        except (exceptions.ConnectionError, exceptions.HTTPClientError):
            fault = f"there is no connection to {_host()}. Check the network and AWS_ENDPOINT_URL"
        except (exceptions.IncompleteReadError, ShortBodyError, SSLError):
            fault = f"the answers of {_host()} break off. Check the network"
        except exceptions.BotoCoreError as error:
            fault = InputError(f"{url}: {_of_setup(error)}.")
        except RuntimeError as error:  # botocore has no class for this
            if "credentials are still expired" not in str(error):
                raise
            fault = InputError(f"{url}: {_EXPIRED}.")
        if isinstance(fault, Exception):  # out here, it has no context that a log would show
            raise fault
    raise KilnError(f"{url}: after {most} tries, {fault}, and run again: finished work is kept.")


def _of_answer(url: str, answer: dict[str, Any]) -> Exception | str:
    """An error to raise, or the words for a fault that may pass."""
    code = str(answer.get("Error", {}).get("Code"))[:60]
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code in _PROBLEMS:
        return RefusedError(f"{url}: {_PROBLEMS[code]}.", code)
    if status == 404:
        return FileNotFoundError(2, "No such object", url)
    if status == 412:
        return ConditionError()
    passing = code in _PASSING or _THROTTLED.search(code)
    if passing or status in (408, 429) or (status >= 500 and status != 501):
        return f"the server still answers {status} ({code}). Wait a while"
    return RefusedError(f"{url}: the server refuses the request ({status}, {code}).", code)


def _of_setup(error: Exception) -> str:
    name = type(error).__name__
    if name in ("NoCredentialsError", "PartialCredentialsError"):
        return "no AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret"
    if "SSO" in name or "Token" in name:
        return _EXPIRED
    if name == "ParamValidationError":
        return _PROBLEMS["InvalidBucketName"]
    return f"the AWS configuration cannot be used ({name}). Check it with `aws s3 ls`"


def _client() -> Any:
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _making:
        if settings not in _clients:
            if broken := [name for name, value in settings if {*"\r\n"} & {*value}]:
                raise InputError(f"{broken[0]} has a line break in it. Set it again.")
            import boto3
            from botocore.config import Config

            config = Config(
                retries={"total_max_attempts": 1},  # its own would not cover reading a body
                connect_timeout=10,
                read_timeout=30,
                max_pool_connections=2 * CONNECTIONS,
                # Not every store takes these checksums. Ours cover reads, and MD5 covers writes.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            try:
                _clients[settings] = boto3.Session().client("s3", config=config)
            except ValueError:
                raise InputError("AWS_ENDPOINT_URL or the region is not valid. Check it.") from None
        return _clients[settings]


def _host() -> str:
    return urlsplit(str(_client().meta.endpoint_url)).netloc.rpartition("@")[2]


def _forget_clients() -> None:
    """A forked child must not talk over its parent's connections."""
    global _making
    _making = Lock()
    _clients.clear()


os.register_at_fork(after_in_child=_forget_clients)
