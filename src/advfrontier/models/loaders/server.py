"""The user's own server on the Open Inference Protocol, which is KServe's v2, over REST."""

import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from advfrontier.config.problem import Options
from advfrontier.errors import InputError, ServerError
from advfrontier.models.hosts import LONGEST_WAIT, Answer, Host, TransientError, key_in, may_pass
from advfrontier.models.loaders.signatures import Columns, Signature, from_signature
from advfrontier.models.model import Model

MOST_REPLY_BYTES = 64 << 20
_FIRST_WAIT = 0.25
_USUAL = "http://HOST:PORT/v2/models/NAME"
_PATH = re.compile(r"(.*/v2/models/([^/]+)(?:/versions/[^/]+)?)(?:/infer)?")
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_MALFORMED = ValueError, LookupError, TypeError, OverflowError, RecursionError

T = TypeVar("T")


class _Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int] = Field(max_length=16)
    parameters: dict[str, Any] | None = None


class _Metadata(BaseModel):
    name: str
    inputs: list[_Tensor] | None = None
    outputs: list[_Tensor] | None = None
    parameters: dict[str, Any] | None = None


def name_at(url: str) -> str:
    return found[2] if (found := _PATH.fullmatch(url.rstrip("/"))) else "server"


def load_server(url: str, options: Options) -> Model:
    if not isinstance(options.server_timeout, int | float) or not 0 < options.server_timeout < math.inf:
        raise InputError(f"--server-timeout is {options.server_timeout!r:.60}. Give seconds above 0.")
    setting = "--server-token-variable"
    host = Host.at(url, key_in(options.server_token_variable, setting), setting, _USUAL)
    if not (found := _PATH.fullmatch(host.path)):
        raise InputError(f"The address names no model on the Open Inference Protocol. Write it as {_USUAL}.")
    client = _Client(host, options)
    metadata = client.ask(found[1], None, _Metadata.model_validate_json)
    served = _ServedModel(client, f"{found[1]}/infer", metadata, options)
    # The same model may be served at another address, and another at this one. Its answers tell.
    digest = hashlib.sha256(metadata.model_dump_json().encode()).hexdigest()
    return replace(from_signature(digest, served.signature, served), contents=digest)


class _Client:
    """Counts every request, and sends one again after a fault that may pass."""

    def __init__(self, host: Host, options: Options) -> None:
        self._host, self._options, self._requests = host, options, 0
        self._has_predicted = False
        self._failure: str | None = None

    def ask(self, path: str, request: object, read: Callable[[bytes], T]) -> T:
        retries = self._options.server_retries
        for retry in range(retries + 1):
            self._charge()
            try:
                answer = self._host.ask(path, request, MOST_REPLY_BYTES, self._options.server_timeout)
                found = self._content(answer, read)
            except TransientError as error:
                cause, asked = error.args
            else:
                self._has_predicted |= request is not None
                return found
            if retry < retries:
                time.sleep(min(max(_FIRST_WAIT * 2**retry, asked), LONGEST_WAIT))
        fix = "Check the server, or raise --server-retries or --server-timeout."
        raise self._stop(f"The server failed {retries + 1} times in a row: {cause}. {fix}")

    def _charge(self) -> None:
        if self._failure is not None:  # later work would wait through all the retries again
            raise ServerError(self._failure)
        if self._requests >= self._options.server_requests:
            raise self._stop(f"The cap of {self._requests:,} requests was reached. Raise --server-requests.")
        self._requests += 1

    def _stop(self, message: str) -> ServerError:
        self._failure = message
        return ServerError(message)

    def _content(self, answer: Answer, read: Callable[[bytes], T]) -> T:
        status, cause = answer.status, f"it answered with status {answer.status}{self._said(answer)}"
        if may_pass(status):
            raise TransientError(cause, answer.wait)
        if 300 <= status < 400:
            cause, fix = f"{cause}, a redirect, which is never followed", "Give the address that it leads to."
        elif status in (401, 403):
            fix = "Check the token, whose variable --server-token-variable names."
        elif status == 413:
            fix = "Lower --server-batch."
        elif status != 200:
            fix = "Check the address, the inputs in the model's metadata, and --server-batch."
        elif len(answer.body) > MOST_REPLY_BYTES:
            cause, fix = (
                f"its reply is over the limit of {MOST_REPLY_BYTES >> 20} MB",
                "Lower --server-batch.",
            )
        else:
            with suppress(*_MALFORMED):
                return read(answer.body)
            cause = "its reply is cut short, lacks a row, or is not in the Open Inference Protocol's JSON"
            raise TransientError(cause, 0)
        message = f"The server cannot be used: {cause}. {fix}"
        raise self._stop(message) if self._has_predicted else InputError(message)

    def _said(self, answer: Answer) -> str:
        """A refusal of the token often quotes a part of it."""
        if answer.status >= 400 and answer.status not in (401, 403):
            with suppress(*_MALFORMED):
                text, key = str(json.loads(answer.body)["error"]), self._host.key
                return f" ({(text.replace(key, '[token]') if key else text)[:200]!a})"
        return ""


class _ServedModel:
    def __init__(self, client: _Client, path: str, metadata: _Metadata, options: Options) -> None:
        self._client, self._path, self._metadata = client, path, metadata
        self._inputs = {one.name: one for one in metadata.inputs or ()}
        self.signature = _signature_of(list(self._inputs.values()))
        self._fixed_rows = next((one.shape[0] for one in self._inputs.values() if one.shape[0] > 0), None)
        self._rows = self._fixed_rows or options.server_batch
        if self._rows > options.server_batch:
            raise InputError(f"The server takes {self._rows:,} rows at once. Raise --server-batch to that.")
        named = [options.output] if isinstance(options.output, str) and not options.output.isdigit() else []
        self._outputs = list(dict.fromkeys([*(one.name for one in metadata.outputs or ()), *named]))

    def __call__(self, given: NDArray[Any] | Columns) -> dict[str, NDArray[Any]]:
        tensors = given if isinstance(given, Mapping) else {next(iter(self._inputs), "input-0"): given}
        count, parts = len(next(iter(tensors.values()))), []
        for start in range(0, count, self._rows):
            stop = start + self._rows if self._fixed_rows else min(start + self._rows, count)
            parts.append(self._infer(tensors, np.arange(start, stop).clip(max=count - 1)))
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}

    def _infer(self, tensors: Columns, rows: NDArray[Any]) -> dict[str, NDArray[Any]]:
        request: dict[str, Any] = {"inputs": [self._encoded(name, x[rows]) for name, x in tensors.items()]}
        if self._outputs:
            request["outputs"] = [{"name": name} for name in self._outputs]
        if self.signature.columns:
            request["parameters"] = _content_type(self._metadata.parameters, "pd")
        return self._client.ask(self._path, request, lambda body: _outputs_in(body, len(rows)))

    def _encoded(self, name: str, x: NDArray[Any]) -> dict[str, Any]:
        declared = self._inputs.get(name)
        shape = x.shape + (1,) * (len(declared.shape) - x.ndim if declared else 0)
        values = x.ravel().tolist()
        if x.dtype.kind == "f" and np.isnan(x).any():  # JSON has no NaN
            values = [None if value != value else value for value in values]
        tensor = {"name": name, "shape": shape, "datatype": _DATATYPES[x.dtype], "data": values}
        if declared and x.dtype.kind == "O":
            tensor["parameters"] = _content_type(declared.parameters, "str")
        return tensor


def _content_type(declared: Mapping[str, Any] | None, usual: str) -> dict[str, Any]:
    """By this parameter MLServer and KServe make a DataFrame of the inputs, and text of their bytes."""
    return {"content_type": (declared or {}).get("content_type") or usual}


def _signature_of(inputs: list[_Tensor]) -> Signature:
    for one in inputs:
        if one.datatype not in _DTYPES or not one.shape:
            cause = f"The server's input {one.name[:60]!a} is {one.datatype[:20]!a} of shape {one.shape}"
            raise InputError(
                f"{cause}. Declare it with a type of the protocol, and the rows as its first axis."
            )
    if not inputs:
        return Signature()
    if len(inputs) == 1 and inputs[0].datatype != "BYTES" and len(inputs[0].shape) > 1:
        shape = tuple(size if size > 0 else None for size in inputs[0].shape[1:])
        return Signature(dtype=_DTYPES[inputs[0].datatype], shape=shape)
    if wide := [one.name for one in inputs if any(size > 1 for size in one.shape[1:])]:
        raise InputError(
            f"The server's input {wide[0][:60]!a} takes more than one column. Declare an input for each "
            "column, or one tensor of numbers for all."
        )
    return Signature({one.name: _DTYPES[one.datatype] for one in inputs})


def _outputs_in(body: bytes, rows: int) -> dict[str, NDArray[Any]]:
    found = {}
    for output in json.loads(body)["outputs"]:
        values = np.array(output["data"], _DTYPES[output["datatype"]]).reshape(output["shape"])
        if values.shape[0] != rows or not values.size:
            raise ValueError("an output lacks a row")
        values = values.reshape(rows, -1)
        found[str(output["name"])] = values[:, 0] if values.shape[1] == 1 else values
    if not found:
        raise ValueError("there is no output")
    return found
