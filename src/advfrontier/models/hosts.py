"""Requests in JSON to the one host that the user named.

`http.client` follows no redirect, uses no proxy and unpacks nothing, so a request goes only where the user
said, and the cap on a reply is a cap on memory. It also shows its socket, which urllib3 and httpx do not
until the headers are in, so an answer that trickles can be cut off.
"""

import http.client
import ipaddress
import json
import os
import re
import socket
import ssl
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from advfrontier.errors import InputError

LONGEST_WAIT = 60
"""In seconds, before a request is sent again."""


class TransientError(Exception):
    """Its arguments are the cause, and the seconds that the server asks us to wait."""


class Answer(NamedTuple):
    status: int
    body: bytes
    """Up to just over the cap."""
    wait: float
    """The seconds of its `Retry-After`."""


def may_pass(status: int) -> bool:
    return status in (408, 429) or status >= 500


def key_in(variable: str | None, setting: str) -> str:
    """Empty without a variable. That is never quoted, in case it is the key itself."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable is not None and not key:
        cause = f"The environment variable that {setting} names is not set"
        raise InputError(f"{cause}. Give its name, not the key.")
    if not re.fullmatch("[!-~]*", key):
        raise InputError("The key holds a space, a line break or a character beyond ASCII. Set it again.")
    return key


@dataclass(frozen=True)
class Host:
    """No message quotes its address, which may hold a password."""

    address: SplitResult
    key: str = field(repr=False)

    @classmethod
    def at(cls, url: str, key: str, setting: str, usual: str) -> "Host":
        """`setting` names the key's variable, and `usual` is the form of a good URL."""
        try:
            address = urlsplit(url)
            is_sound = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            is_sound = False
        if not is_sound or not re.fullmatch("[!-~]+", url):
            raise InputError(f"The target is no address. Write it as {usual}.")
        if "@" in address.netloc or address.query or address.fragment:
            raise InputError(f"The address holds a user, a query or a fragment. For a key, use {setting}.")
        if key and address.scheme == "http" and not _is_loopback(address.hostname or ""):
            raise InputError("The key would cross the network unencrypted. Use https, or a loopback tunnel.")
        return cls(address, key)

    @property
    def path(self) -> str:
        return self.address.path.rstrip("/")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Reading the trusted certificates takes longer than most requests."""
        return ssl.create_default_context()

    def _connection(self, seconds: float) -> http.client.HTTPConnection:
        if self.address.scheme == "https":
            return http.client.HTTPSConnection(self.address.netloc, timeout=seconds, context=self._tls)
        return http.client.HTTPConnection(self.address.netloc, timeout=seconds)

    def ask(self, path: str, request: object, most_bytes: int, timeout: float, left: float = 1e6) -> Answer:
        """Posts the request, or gets the path if it is None. `left` are the seconds before a deadline."""
        method, content = ("GET", None) if request is None else ("POST", json.dumps(request).encode())
        headers = {"Content-Type": "application/json", "User-Agent": "advfrontier"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        end, cause = time.monotonic() + (seconds := min(timeout, left)), ""
        try:
            with ExitStack() as stack:
                connection = stack.enter_context(closing(self._connection(seconds)))
                connection.connect()
                # A socket's timeout starts afresh with each byte, so it would never end a trickle.
                watch = threading.Timer(end - time.monotonic(), _hang_up, [connection.sock])
                stack.callback(watch.cancel)
                watch.start()
                connection.request(method, path, content, headers)
                answer = stack.enter_context(connection.getresponse())
                body = answer.read(most_bytes + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = f"the connection failed ({type(error).__name__})"  # its text may be the server's
        if time.monotonic() >= end:
            cause = f"the endpoint timed out after {timeout:g} s"
        if cause:
            raise TransientError(cause, 0)
        return Answer(answer.status, body, _seconds_in(answer.getheader("Retry-After", "")))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _hang_up(line: socket.socket) -> None:
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


def _seconds_in(retry_after: str) -> float:
    """It is a number of seconds, or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
