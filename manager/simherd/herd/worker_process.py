"""The owner's end of one worker process: its messages, and the ways in which it can end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from simherd.diagnosis.evidence import Evidence, Symptom
from simherd.herd import system
from simherd.herd.channel import Channel, Kind, Message
from simherd.herd.child import Child
from simherd.herd.environment import worker_environment
from simherd.herd.rendezvous import ADDRESS_VARIABLE, new_rendezvous
from simherd.herd.source import HostStatus, Launch
from simherd.herd.vitals import PROBE_S, ActivityProbe, MemoryWatch
from simherd.herd.waiter import Waiter

_EXIT_AFTER_DISCONNECT_S = 1.0
_HEARTBEAT_SLACK_S = 2.0
_MEMORY_SAMPLE_S = 5.0
_AWAITING_OWNER = frozenset((Kind.READY, Kind.STEP, Kind.REPLY, Kind.FAILED))


class WorkerProcess:
    """Calls `on_failure` at most once, however many symptoms one death has."""

    def __init__(
        self,
        launch: Launch,
        threads: int,
        waiter: Waiter,
        on_message: Callable[[Message], None],
        on_failure: Callable[[Evidence], None],
    ) -> None:
        self.log = launch.log_dir / f"worker-{launch.worker_id}.log"
        self.status = HostStatus()
        self._launch = launch
        self._waiter = waiter
        self._on_message = on_message
        self._on_failure = on_failure
        self._channel: Channel | None = None
        self._transport_error: str | None = None
        self._probe: ActivityProbe | None = None
        self._patience = launch.start_timeout
        self._listening = True
        self._owes_message = True
        self._ended_simulator: int | None = None

        self._rendezvous = rendezvous = new_rendezvous()
        try:
            self._child = Child(
                [sys.executable, "-P", "-u", "-m", "simherd.herd.worker"],
                self.log,
                environment=worker_environment(threads) | {ADDRESS_VARIABLE: rendezvous.address},
                watches_lifeline=True,
                inherited=rendezvous.inherited,
                on_exit=self._end_simulator,
            )
        except BaseException:
            rendezvous.abandon()
            raise
        self.pid = self._child.pid
        self._memory = MemoryWatch(self.pid)
        waiter.watch(self._child.exited, self._on_exit)
        waiter.set_deadline(self._on_silence, self._patience)
        waiter.set_alarm(self._sample_memory, _MEMORY_SAMPLE_S)
        if rendezvous.arrived is None:
            self._on_arrival()
        else:
            waiter.watch(rendezvous.arrived, self._on_arrival)

    def send(self, kind: Kind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        """Never raises for a dead worker: the next wait finds out why it died."""
        if self._channel is None or self._transport_error or not self._listening:
            return
        self._owes_message = True
        self._expect_message()
        try:
            self._channel.send(kind, body, raw)
        except OSError as error:
            self._note_transport_error(error)
        else:
            if self._channel.unsent:
                self._waiter.watch(self._channel.socket, self._on_ready, write=True)

    def take_reply(self, timeout_ms: float) -> bytes | None:
        """Past the common wait, for the usual case. Whatever else has come takes the usual way."""
        channel = self._channel
        if channel is None or self._transport_error or not self._listening:
            return None
        try:
            reply = channel.take_reply(timeout_ms)
        except OSError as error:
            self._note_transport_error(error)
            return None
        if reply is not None:
            self._owes_message = False
            self._waiter.clear_alarm(self._on_silence)
        elif channel.has_read_ahead:
            self._on_ready()
        return reply

    def ask_to_close(self) -> None:
        if self._channel is None:
            self._child.terminate()
        self.send(Kind.CLOSE)
        self._on_message = lambda message: None
        self._on_failure = lambda evidence: None

    @property
    def has_exited(self) -> bool:
        return self._child.returncode is not None

    @property
    def is_closing(self) -> bool:
        """After `ask_to_close`: whether it is still worth waiting for."""
        return self._listening and not self.has_exited

    def close(self) -> None:
        """Kills the worker and its simulator, if they still live."""
        self._stop_listening()
        self._child.close()
        self._end_simulator()
        if self._channel:
            self._channel.socket.close()
        else:
            self._rendezvous.abandon()

    def _on_arrival(self) -> None:
        self._waiter.forget(self._rendezvous.arrived)
        self._channel = Channel(self._rendezvous.take())
        self._waiter.watch(self._channel.socket, self._on_ready)
        self.send(Kind.START, self._launch)

    def _on_ready(self, to_the_end: bool = False) -> None:
        channel = self._channel
        assert channel
        if channel.unsent:
            try:
                channel.flush()
            except OSError as error:
                self._note_transport_error(error)
            self._waiter.watch(channel.socket, self._on_ready, write=bool(channel.unsent))
        while self._listening:
            try:
                message = channel.receive()
            except (EOFError, OSError) as error:
                self._note_transport_error(error)
                self._waiter.forget(channel.socket)
                return
            if message is None:
                self._expect_message()  # Even part of a message shows that it is alive.
                return
            self._patience = self._launch.timeout + _HEARTBEAT_SLACK_S
            if message.kind in _AWAITING_OWNER:
                self._owes_message = False
                self._waiter.clear_alarm(self._on_silence)
            else:
                self._expect_message()
            if message.kind == Kind.STATUS:
                self.status = message.body
            self._on_message(message)
            if not (channel.has_read_ahead or to_the_end):
                return

    def _expect_message(self) -> None:
        """A worker that waits for its owner may pass on a notice, yet has no deadline."""
        if self._owes_message:
            self._probe = None
            self._waiter.set_deadline(self._on_silence, self._patience)

    def _sample_memory(self) -> None:
        self._memory.sample()
        self._waiter.set_alarm(self._sample_memory, _MEMORY_SAMPLE_S)

    def _note_transport_error(self, error: Exception) -> None:
        """A broken socket is a symptom. The exit status that follows it is the cause."""
        assert self._channel
        self._channel.unsent.clear()
        if self._transport_error is None:
            self._transport_error = f"{type(error).__name__}: {error}"
            self._waiter.set_deadline(self._on_disconnect, _EXIT_AFTER_DISCONNECT_S)

    def _on_exit(self) -> None:
        if self._channel:
            self._on_ready(to_the_end=True)  # Its last messages may explain.
        self._fail("exit", self._memory.facts())

    def _on_disconnect(self) -> None:
        self._fail("disconnect", {})

    def _on_silence(self) -> None:
        if self._probe is None:
            system.request_stack_dump(self.pid)
            self._probe = ActivityProbe(self.pid, with_children=False)
            self._waiter.set_deadline(self._on_silence, PROBE_S)
        else:
            facts = {"waited": f"{self._patience:g}", "activity": self._probe.verdict()}
            self._fail("silence", facts)

    def _fail(self, symptom: Symptom, facts: dict[str, str]) -> None:
        if not self._listening:
            return
        self._stop_listening()
        self._on_failure(
            Evidence(
                process="worker",
                phase=self.status.phase,
                symptom=symptom,
                returncode=self._child.returncode,
                transport_error=self._transport_error,
                logs=[self.log],
                facts=facts,
            )
        )

    def _stop_listening(self) -> None:
        self._listening = False
        self._waiter.clear_alarm(self._on_silence)
        self._waiter.clear_alarm(self._on_disconnect)
        self._waiter.clear_alarm(self._sample_memory)
        self._waiter.forget(self._child.exited)
        self._waiter.forget(self._channel.socket if self._channel else self._rendezvous.arrived)

    def _end_simulator(self) -> None:
        pid = self.status.simulator_pid
        if pid is not None and pid != self._ended_simulator:
            self._ended_simulator = pid
            system.kill_family(pid)
