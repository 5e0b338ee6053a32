"""Serve a policy's infer() over a websocket, in openpi's protocol.

The server first sends its metadata. It then answers each observation with a chunk of actions, or
with an error as text. Messages are msgpack, with arrays encoded as in openpi's msgpack_numpy.py.

Needs:  the [serve] extra; policy_inputs.py and what it needs.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from threading import Lock
from typing import TYPE_CHECKING, Protocol

import numpy as np

from errors import InputError, add_error_context, import_optional
from policy_inputs import PROMPT_KEYS, Observation, flatten_dict

if TYPE_CHECKING:
    from websockets.http11 import Request, Response
    from websockets.sync.server import Server, ServerConnection

MAX_MESSAGE_BYTES = 64_000_000  # four 1080p frames take 25 MB


class ChunkPolicy(Protocol):
    @property
    def server_metadata(self) -> Mapping[str, object]: ...

    def infer(self, observation: Observation) -> dict[str, np.ndarray]: ...


def pack_array(array: np.ndarray) -> dict[bytes, object]:
    """msgpack's `default` hook."""
    return {
        b"__ndarray__": True,
        b"data": array.tobytes(),
        b"dtype": array.dtype.str,
        b"shape": array.shape,
    }


def unpack_array(fields: dict) -> object:
    """msgpack's `object_hook`."""
    if b"__npgeneric__" in fields:
        return fields[b"data"]
    if b"__ndarray__" in fields:  # frombuffer() rejects arrays of Python objects
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    return fields


def decode_observation(message: bytes | str) -> Observation:
    msgpack = import_optional("msgpack", "serve")
    with add_error_context("the message"):
        observation = flatten_dict(msgpack.unpackb(message, object_hook=unpack_array))
    for key, value in observation.items():
        if key not in PROMPT_KEYS and isinstance(value, str):
            observation[key] = np.array(value)  # a string would be opened as an image file
    return observation


def answer_health_check(connection: ServerConnection, request: Request) -> Response | None:
    if request.path == "/healthz":
        return connection.respond(HTTPStatus.OK, "OK\n")
    return None


def make_server(policy: ChunkPolicy, host: str, port: int) -> Server:
    """A listening server. Call its serve_forever()."""
    msgpack = import_optional("msgpack", "serve")
    exceptions = import_optional("websockets.exceptions", "serve")
    inference_lock = Lock()  # each connection has its own thread

    def answer_request(message: bytes | str) -> bytes | str:
        try:
            observation = decode_observation(message)
            with inference_lock:
                start_time = time.monotonic()
                result = policy.infer(observation)
        except InputError as error:
            return str(error)  # openpi's client raises a text message as an error
        timing = {"infer_ms": 1000 * (time.monotonic() - start_time)}
        return msgpack.packb({**result, "server_timing": timing}, default=pack_array)

    def handle_connection(connection: ServerConnection) -> None:
        with suppress(exceptions.ConnectionClosed):
            connection.send(msgpack.packb(policy.server_metadata))
            for message in connection:
                connection.send(answer_request(message))

    serve = import_optional("websockets.sync.server", "serve").serve
    with add_error_context(f"cannot listen on {host}, --port {port}"):
        return serve(
            handle_connection,
            host,
            port,
            process_request=answer_health_check,
            origins=[None],  # a web page can connect to 127.0.0.1, but always sends an Origin
            max_size=MAX_MESSAGE_BYTES,
            compression=None,
        )
