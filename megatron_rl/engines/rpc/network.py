"""This module connects to rollout servers. Both ends prove that they hold the job's token before any message."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from model_bridges.errors import UserError

CONNECT_SECONDS = 10


class Channel:
    """The part of `multiprocessing`'s `Connection` that we use, for a peer on the network."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self.local_host = connected, connected.getsockname()[0]
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that has vanished acknowledges nothing; the default would wait for it a quarter of an hour.
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000)
        self._connection = Connection(os.dup(connected.fileno()))
        self.send_bytes, self.recv_bytes = self._connection.send_bytes, self._connection.recv_bytes
        self.poll = self._connection.poll

    def authenticate(self, token: str, serving: bool, seconds: float) -> None:
        """By HMAC challenges, so the token itself never travels."""
        self._wait_at_most(seconds)
        for challenge in (deliver_challenge, answer_challenge)[:: 1 if serving else -1]:
            challenge(self._connection, token.encode())
        self._wait_at_most(0)

    def close(self) -> None:
        """Also wakes a thread that is reading. The descriptor goes with the last reference."""
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)

    def _wait_at_most(self, seconds: float) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(seconds + 0.999), 0))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def connect(address: str, token: Callable[[], str], seconds: float) -> Channel:
    """`seconds` is for the server's process to start. Raises `OSError` or `EOFError` if it is not there."""
    channel = Channel(socket.create_connection(split_address(address), CONNECT_SECONDS))
    try:
        channel.authenticate(token(), serving=False, seconds=seconds)
    except AuthenticationError:
        raise UserError(
            f"The rollout server at {address} has another token. Give both the same output_dir, or the same "
            "MEGATRON_RL_TOKEN."
        ) from None
    return channel


def accept(listener: socket.socket, token: str, follow: Callable[[Channel], None]) -> None:
    """For ever. Each client has a thread, so one that says nothing holds up no other."""

    def admit(connected: socket.socket) -> None:
        with (
            contextlib.suppress(OSError, EOFError, AuthenticationError),
            contextlib.closing(Channel(connected)) as peer,
        ):
            peer.authenticate(token, serving=True, seconds=CONNECT_SECONDS)
            follow(peer)

    while True:
        with contextlib.suppress(OSError):
            threading.Thread(target=admit, args=(listener.accept()[0],), daemon=True).start()
