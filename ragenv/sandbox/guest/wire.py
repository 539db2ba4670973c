"""Messages between host and guest: a JSON object behind its length."""

import socket
from json import dumps, loads  # By name, since a test may patch the module.
from typing import Any

MAX_BYTES = 16 << 20


def frame(message: dict[str, Any]) -> bytes:
    data = dumps(message).encode()
    return len(data).to_bytes(4) + data


def unframe(data: bytearray) -> dict[str, Any] | None:
    """The message at the start of untrusted `data`, or None if it is not whole yet."""
    if len(data) < 4:
        return None
    length = int.from_bytes(data[:4])
    if length > MAX_BYTES:
        raise ValueError(f"its result is over {MAX_BYTES >> 20} MiB")
    if len(data) < 4 + length:
        return None
    try:
        message = loads(data[4 : 4 + length])
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ValueError("it wrote to the sandbox's own channel")
    return message


def send(channel: socket.socket, message: dict[str, Any]) -> None:
    channel.sendall(frame(message))


def receive(channel: socket.socket) -> Any:
    length = int.from_bytes(_read_exactly(channel, 4))
    return loads(_read_exactly(channel, length))


def _read_exactly(channel: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        chunk = channel.recv(min(length - len(data), 1 << 20))
        if not chunk:
            raise EOFError
        data += chunk
    return data
