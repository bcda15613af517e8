"""How a mesh's processes agree and hand one another memory. Every wait has a deadline.

Small values travel as JSON through `jax.distributed`'s key-value store. File descriptors are pushed
over Unix sockets in Linux's abstract namespace, which leaves nothing behind after a crash. A socket
only ever receives, so connecting to it gains a stranger nothing; its name is random and is bound
before it is published, so nobody can pose as it; and each end checks the other's user.
"""

import collections
import contextlib
import hmac
import json
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_custom_ar._base import _compat
from jax_custom_ar._base._errors import CollectiveError
from jax_custom_ar._peers._driver import Shareable

# Once all have joined, a wait covers a peer's work, such as loading kernels or a failing self-test.
_STEP_SECONDS = 60.0

_rendezvous_counts: collections.Counter[str] = collections.Counter()


class StepFailed(Exception):
    """A set-up step failed in some process. Every process raises it, with the same text."""


class Rendezvous:
    """One rendezvous of `processes`. Each must call the same methods in the same order."""

    def __init__(
        self, name: str, processes: Sequence[int], timeout: float, me: int | None = None
    ) -> None:
        self._name, self._timeout = name, timeout
        self._number = _rendezvous_counts[name]
        self._me = jax.process_index() if me is None else me
        self._processes = sorted(set(processes))
        self._step = 0

    def exchange(self, value: Any) -> dict[int, Any]:
        """Every process's `value`, by process index."""
        if self._processes == [self._me]:
            return {self._me: json.loads(json.dumps(value))}
        prefix = f"jax_custom_ar/{self._name}/{self._number}/{self._step}/"
        try:
            texts = self._gather(prefix, json.dumps(value))
        except RuntimeError as error:
            raise CollectiveError(
                f"process {self._leave(prefix)} did not join connect within {self._timeout:g} s; "
                "every process of the mesh must connect, or run the same program, in the same order"
            ) from error
        values = {}
        for process, text in zip(self._processes, texts, strict=True):
            try:
                values[process] = json.loads(text)
            except ValueError:
                raise CollectiveError(
                    f"process {process} sent something other than JSON during connect; install "
                    "the same version of jax_custom_ar for every process"
                ) from None
        # A rendezvous that nobody joined does not count, so that a second try finds the late ones.
        _rendezvous_counts[self._name] = self._number + 1
        self._step += 1
        self._timeout = max(self._timeout, _STEP_SECONDS)
        return values

    def _gather(self, prefix: str, text: str) -> list[str]:
        """The first process reads all and publishes them, so P processes make 3 P requests."""
        store, deadline = _compat.key_value_store(), time.monotonic() + self._timeout

        def get(key: object) -> str:
            wait_ms = max(1, round(1000 * (deadline - time.monotonic())))
            return store.blocking_key_value_get(f"{prefix}{key}", wait_ms)

        store.key_value_set(f"{prefix}{self._me}", text, allow_overwrite=True)
        first, *others = self._processes
        if self._me != first:
            return json.loads(get("all"))
        texts = [text, *map(get, others)]
        store.key_value_set(f"{prefix}all", json.dumps(texts), allow_overwrite=True)
        return texts

    def _leave(self, prefix: str) -> int:
        """Withdraws this process's value, and returns the process that is most to blame."""
        store, keys = _compat.key_value_store(), set()
        with contextlib.suppress(RuntimeError):
            # So that those who give up later do not take this process for the absent one.
            store.key_value_set(f"{prefix}left{self._me}", "1", allow_overwrite=True)
            store.key_value_delete(f"{prefix}{self._me}")
            keys = {key.rpartition("/")[2] for key, _ in store.key_value_dir_get(prefix)}
        others = (process for process in self._processes if process != self._me)
        return min(others, key=lambda process: (f"{process}" in keys, f"left{process}" in keys))

    def together(self, step: Callable[[], Any]) -> dict[int, Any]:
        """Runs `step` in every process, and returns all results only if it failed in none."""
        try:
            outcome = {"value": step()}
        except (RuntimeError, OSError) as error:
            outcome = {"error": str(error)}
        outcomes = self.exchange(outcome)
        for process, outcome in outcomes.items():
            if "error" in outcome:
                where = f"in process {process}, " if len(outcomes) > 1 else ""
                raise StepFailed(where + outcome["error"])
        return {process: outcome["value"] for process, outcome in outcomes.items()}

    def share(
        self, offers: Mapping[int, Mapping[str, Shareable]], cleanup: contextlib.ExitStack
    ) -> dict[str, Shareable]:
        """Gives each process its labelled `offers`, and returns those made to this one.

        Descriptors that arrive stay open until `cleanup` closes.
        """
        if self._processes == [self._me]:
            return {}
        inbox = Inbox(cleanup)
        addresses = self.together(inbox.listen)

        def send() -> dict[str, dict[str, str]]:
            fabric: dict[str, dict[str, str]] = {}
            for process, offer in offers.items():
                descriptors = {k: v for k, v in offer.items() if isinstance(v, int)}
                if descriptors:
                    send_descriptors(addresses[process], descriptors, self._timeout)
                fabric[str(process)] = {
                    k: v.hex() for k, v in offer.items() if isinstance(v, bytes)
                }
            return fabric

        received: dict[str, Shareable] = {}
        for handles in self.together(send).values():
            mine = handles.get(str(self._me), {})
            received |= {label: bytes.fromhex(text) for label, text in mine.items()}
        self.together(lambda: received.update(inbox.drain()))
        return received


def _same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1] == os.geteuid()


class Inbox:
    """Receives descriptors from processes of the same user that know its secret."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._secret = secrets.token_hex(16)

    def listen(self) -> dict[str, str]:
        """Opens the socket, and returns the address to give to senders."""
        name = f"jax_custom_ar-{secrets.token_hex(16)}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._cleanup.enter_context(self._socket)
        self._socket.bind(f"\0{name}")
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        return {"name": name, "secret": self._secret}

    def drain(self) -> dict[str, int]:
        """What has been sent so far. It never waits, so a stranger cannot hold it up."""
        received: dict[str, int] = {}
        for _ in range(socket.SOMAXCONN):
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                break
            with connection, contextlib.suppress(BlockingIOError, ConnectionError):
                connection.setblocking(False)
                if not _same_user(connection):
                    continue
                message, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 250)
                for descriptor in descriptors:
                    self._cleanup.callback(os.close, descriptor)
                secret, _, labels = message.partition(b" ")
                if hmac.compare_digest(secret, self._secret.encode()):
                    received.update(zip(json.loads(labels), descriptors, strict=False))
        return received


def send_descriptors(
    address: Mapping[str, str], labelled: Mapping[str, int], timeout: float
) -> None:
    """Queues descriptors at an `Inbox`, which need not be reading yet."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(timeout)
        try:
            connection.connect(f"\0{address['name']}")
        except OSError as error:
            raise OSError(
                f"a peer's socket is out of reach ({error}); the processes of one node must share "
                "a network namespace"
            ) from error
        if not _same_user(connection):
            raise PermissionError("a peer runs as another user, so it was given no memory")
        message = f"{address['secret']} {json.dumps(list(labelled))}"
        socket.send_fds(connection, [message.encode()], list(labelled.values()))
