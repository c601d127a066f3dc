"""Waits for one simulator's next message, and finds out why if none comes."""

from __future__ import annotations

import logging
import math
import time

from simherd.cause import Phase
from simherd.diagnosis.evidence import Symptom
from simherd.herd.channel import Message
from simherd.herd.deadline import LONGEST_COUNTED_GAP_S, LOOK_S, WAKE_GRACE_S
from simherd.herd.owner import OwnerConnection
from simherd.herd.source import LaunchSpec
from simherd.unity import communicator
from simherd.unity.grpc_server import GrpcCall, GrpcConnection, GrpcServer
from simherd.unity.messages import communicator_pb2 as pb
from simherd.unity.player_process import PlayerProcess

_LOG_SIZE_CHECK_S = 0.01
"""This is short, as a script in an endless loop can log 100 MB in a quarter of a second."""
_FIRST_SIZE_CHECK_S = 0.025
"""Counted from a step's start. Waking the worker in every step costs several percent."""
_EXIT_AFTER_DISCONNECT_S = 1.0
_MOST_WARNINGS = 20


class SimulatorEnded(Exception):
    """The simulator will send no further message."""

    def __init__(self, symptom: Symptom, **facts: str) -> None:
        super().__init__(symptom)
        self.symptom = symptom
        self.facts = facts


class UnityClient:
    """Represents the simulator that has connected to the gRPC server, and receives its calls.

    Every wait here also ends when the simulator dies, disconnects or logs a fatal line.
    """

    def __init__(
        self, owner: OwnerConnection, server: GrpcServer, player: PlayerProcess | None
    ) -> None:
        self.phase: Phase = "launch"
        self.unanswered: GrpcCall | None = None
        self._owner = owner
        self._server = server
        self._calls = server.calls
        self._player = player
        self._connection: GrpcConnection | None = None
        self._closed_at: float | None = None
        self._next_look = 0.0
        self._looked_at, self._woke_at = time.monotonic(), -math.inf
        self._next_size_check = self._answered_at = 0.0
        self._warned: set[str] = set()

    def next_message(self, timeout: float, starting: LaunchSpec | None = None) -> pb.UnityMessage:
        """Returns the simulator's next message, or raises `SimulatorEnded`.

        A player that is `starting` may overrun `timeout` for as long as its log grows.
        """
        waited, last = 0.0, time.monotonic()
        while True:
            while self._calls:
                if (message := self._accept_call(self._calls.popleft())) is not None:
                    return message
            self._owner.heartbeat()
            self._wait()
            now = time.monotonic()
            # A long gap means that this process was suspended too, as a scheduler does to a job.
            waited, last = waited + min(now - last, LONGEST_COUNTED_GAP_S), now
            if waited >= timeout and not self._calls and now >= self._woken_at() + WAKE_GRACE_S:
                quiet_for = math.inf
                if self._player:
                    quiet_for = now - max(self._player.log_grew_at, self._woke_at)
                if not starting or quiet_for >= min(timeout, starting.timeout):
                    raise SimulatorEnded("silence", waited=f"{waited:.0f}")
                if waited >= starting.start_timeout:
                    raise SimulatorEnded("silence", waited=f"{waited:.0f}", still_loading="yes")

    def next_command(self) -> Message:
        """Waits, with no time limit, for the owner's answer to the simulator's open call."""
        while not self._owner.inbox:
            self._wait()
            while self._calls:
                self._accept_call(self._calls.popleft())
        return self._owner.inbox.popleft()

    def answer(self, reply: bytes) -> None:
        if self.unanswered:
            self.unanswered.answer(reply)
            self.unanswered, self._answered_at = None, time.monotonic()

    def _accept_call(self, call: GrpcCall) -> pb.UnityMessage | None:
        """Returns the call's message, or None if it came from another client and was refused."""
        connection = self._connection
        if connection is None:
            return self._accept_first_call(call)
        if self.unanswered or call.connection is not connection:
            if not connection.is_closed:
                self._refuse_call(call)
                return None
            if self.unanswered or _is_handshake(call):
                self._calls.appendleft(call)  # It belongs to the next generation.
                raise SimulatorEnded("disconnect")
            self._connection, self._closed_at = call.connection, None
        self.unanswered = call
        message = communicator.parse(call.request)
        if communicator.is_goodbye(message):
            raise SimulatorEnded("quit")
        if communicator.is_handshake(message):  # It started over on the same connection.
            self._calls.appendleft(call)
            self.unanswered = None
            raise SimulatorEnded("quit")
        return message

    def _accept_first_call(self, call: GrpcCall) -> pb.UnityMessage | None:
        if not self._player and not _is_handshake(call):
            call.answer(communicator.GOODBYE)  # A late call from an earlier simulator.
            return None
        self.unanswered = call
        self._connection = call.connection
        message = communicator.parse(call.request)
        if communicator.is_goodbye(message):
            raise SimulatorEnded("quit")
        return message

    def _refuse_call(self, call: GrpcCall) -> None:
        call.answer(communicator.GOODBYE)
        self._warn(
            f"A second client dialled port {self._server.port}, which is in use, and was turned "
            "away. Give each player a port of its own."
        )

    def _wait(self) -> None:
        # While its call is unanswered, a player's main thread is frozen and logs nothing.
        until = self._next_look
        if self._player and not self.unanswered:
            until = min(until, max(self._next_size_check, self._answered_at + _FIRST_SIZE_CHECK_S))
        self._owner.wait(until - time.monotonic())
        if self._player and self._player.child.returncode is not None:
            self._raise_exit()
        now = time.monotonic()
        if self._player and now >= self._next_size_check:
            is_long = not self.unanswered and now - self._answered_at >= _FIRST_SIZE_CHECK_S
            self._next_size_check = now + (_LOG_SIZE_CHECK_S if is_long else _FIRST_SIZE_CHECK_S)
            if warning := self._player.keep_log_small():
                self._owner.notice(logging.WARNING, warning)
        if now >= self._next_look:
            self._next_look = now + LOOK_S
            self._woken_at()  # It must look often, to tell a suspension from a wait.
            self._check_log()
        if self._connection and self._connection.is_closed:
            self._check_disconnect(now)

    def _woken_at(self) -> float:
        """When this process last woke from a suspension. Its simulator may wake later."""
        now = time.monotonic()
        if now - self._looked_at > LONGEST_COUNTED_GAP_S:
            self._woke_at = now
        self._looked_at = now
        return self._woke_at

    def _raise_exit(self) -> None:
        if any(_is_goodbye(call) for call in self._calls):
            raise SimulatorEnded("quit")
        raise SimulatorEnded("exit")

    def _check_log(self) -> None:
        for marker in self._player.poll_logs(self.phase) if self._player else ():
            if marker.fatal:
                raise SimulatorEnded("marker")
            self._warn(marker.message)

    def _check_disconnect(self, now: float) -> None:
        if self._calls and not self.unanswered:
            return  # Its last call is still to be read.
        self._closed_at = self._closed_at or now
        # A launched player's exit status says more, and is usually about to arrive.
        if not self._player or now - self._closed_at >= _EXIT_AFTER_DISCONNECT_S:
            raise SimulatorEnded("disconnect")

    def _warn(self, text: str) -> None:
        headline = text.partition("\n")[0]
        if headline not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(headline)
            self._owner.notice(logging.WARNING, text)


def _is_handshake(call: GrpcCall) -> bool:
    message = communicator.try_parse(call.request)
    return message is not None and communicator.is_handshake(message)


def _is_goodbye(call: GrpcCall) -> bool:
    message = communicator.try_parse(call.request)
    return message is not None and communicator.is_goodbye(message)
