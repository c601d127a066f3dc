"""The gRPC server that Unity dials. It hands calls to one thread, which answers them in turn."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import grpc

from simherd.diagnosis.evidence import Finding
from simherd.unity import ports
from simherd.unity.conversation import GOODBYE

LARGEST_MESSAGE = 1 << 30
_SERVICE = "communicator_objects.UnityToExternalProto"
_OPTIONS = (("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", LARGEST_MESSAGE))
_HANDLER_THREADS = 4
_STOP_GRACE_S = 1.0
_PORT_ATTEMPTS = 8


class Call:
    """One request. Unity's main thread is frozen until it is answered."""

    __slots__ = ("_reply", "peer", "request")

    def __init__(self, request: bytes, peer: str) -> None:
        self.request = request
        self.peer = peer
        self._reply: SimpleQueue[bytes] = SimpleQueue()

    def answer(self, reply: bytes) -> None:
        self._reply.put(reply)

    def wait_for_answer(self) -> bytes:
        return self._reply.get()


class Link:
    def __init__(self, port: int, host: str | None = None, may_move: bool = False) -> None:
        """Listens on `port`, or with `may_move` on a free one if that is taken."""
        self.bell, self._ringer = socket.socketpair()
        """Readable while calls are waiting."""
        self._waiting: deque[Call] = deque()
        self._unanswered: set[Call] = set()
        self._lock = threading.Lock()
        self._closed = False

        addresses = ports.listening_addresses(host)
        self.port = port
        for _ in range(_PORT_ATTEMPTS):
            if server := self._listen(addresses):
                self._server = server
                return
            if not may_move:
                break
            self.port = ports.any_free_port(addresses[0])
        raise Finding("port-in-use", f"Port {port} is held by {ports.describe_holder(port)}.")

    def take(self) -> Call:
        """The oldest call. Only for when `bell` is readable."""
        self.bell.recv(1)
        return self._waiting.popleft()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for call in self._unanswered:
                call.answer(GOODBYE)
        # With no grace, a reply that is still on its way out is lost.
        self._server.stop(_STOP_GRACE_S).wait(_STOP_GRACE_S)
        self.bell.close()
        self._ringer.close()

    def _listen(self, addresses: Sequence[str]) -> grpc.Server | None:
        if not ports.is_free(addresses, self.port):
            return None
        exchange: Any = grpc.unary_unary_rpc_method_handler(self._exchange)
        handler = grpc.method_handlers_generic_handler(_SERVICE, {"Exchange": exchange})
        server = grpc.server(ThreadPoolExecutor(_HANDLER_THREADS), [handler], options=_OPTIONS)
        bound = False
        with contextlib.suppress(RuntimeError):  # Someone was quicker.
            hosts = (f"[{address}]" if ":" in address else address for address in addresses)
            bound = all(server.add_insecure_port(f"{host}:{self.port}") for host in hosts)
        server.start()  # Only a started server can release the addresses that it did get.
        if bound:
            return server
        server.stop(None).wait(_STOP_GRACE_S)
        return None

    def _exchange(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        call = Call(request, context.peer())
        with self._lock:
            if self._closed:
                return GOODBYE
            self._unanswered.add(call)
            self._waiting.append(call)
            self._ringer.send(b"\0")
        reply = call.wait_for_answer()
        with self._lock:
            self._unanswered.discard(call)
        return reply
