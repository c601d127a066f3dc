"""The owner's end of one worker process: its messages, and the ways in which it can end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from simherd.diagnosis.evidence import Evidence, Symptom
from simherd.herd import system
from simherd.herd.channel import Channel, Message, MessageKind
from simherd.herd.child import ChildProcess
from simherd.herd.environment import worker_environment
from simherd.herd.event_loop import EventLoop
from simherd.herd.rendezvous import ADDRESS_VARIABLE, new_rendezvous
from simherd.herd.source import HostStatus, LaunchSpec
from simherd.herd.vitals import PROBE_S, ActivityProbe, MemoryWatch

_EXIT_AFTER_DISCONNECT_S = 1.0
_HEARTBEAT_SLACK_S = 2.0
_MEMORY_SAMPLE_S = 5.0
_AWAITING_OWNER = frozenset(
    (MessageKind.READY, MessageKind.STEP, MessageKind.REPLY, MessageKind.FAILED)
)


class WorkerProcess:
    """Starts one worker process, exchanges messages with it, and notices if it dies or hangs.

    It calls `on_failure` at most once, however many symptoms one death has.
    """

    def __init__(
        self,
        launch: LaunchSpec,
        threads: int,
        loop: EventLoop,
        on_message: Callable[[Message], None],
        on_failure: Callable[[Evidence], None],
    ) -> None:
        self.log = launch.log_dir / f"worker-{launch.worker_id}.log"
        self.status = HostStatus()
        self._launch = launch
        self._loop = loop
        self._on_message = on_message
        self._on_failure = on_failure
        self._channel: Channel | None = None
        self._transport_error: str | None = None
        self._probe: ActivityProbe | None = None
        self._silence_timeout = launch.start_timeout
        self._listening = True
        self._owes_message = True
        self._ended_simulator: int | None = None

        self._rendezvous = rendezvous = new_rendezvous()
        try:
            self._child = ChildProcess(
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
        loop.watch(self._child.exited, self._on_exit)
        loop.set_deadline(self._on_silence, self._silence_timeout)
        loop.set_timer(self._sample_memory, _MEMORY_SAMPLE_S)
        if rendezvous.arrived is None:
            self._on_arrival()
        else:
            loop.watch(rendezvous.arrived, self._on_arrival)

    def send(self, kind: MessageKind, body: object = None, raw: Sequence[bytes] = ()) -> None:
        """Sends a message. Never raises for a dead worker: the next wait finds out why it died."""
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
                self._loop.watch(self._channel.socket, self._on_ready, write=True)

    def take_reply(self, timeout_ms: float) -> bytes | None:
        """Waits for a REPLY directly, without the event loop. Other messages go the usual way."""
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
            self._loop.clear_timer(self._on_silence)
        elif channel.has_read_ahead:
            self._on_ready()
        return reply

    def ask_to_close(self) -> None:
        if self._channel is None:
            self._child.terminate()
        self.send(MessageKind.CLOSE)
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
        self._loop.forget(self._rendezvous.arrived)
        self._channel = Channel(self._rendezvous.take())
        self._loop.watch(self._channel.socket, self._on_ready)
        self.send(MessageKind.START, self._launch)

    def _on_ready(self, to_the_end: bool = False) -> None:
        channel = self._channel
        assert channel
        if channel.unsent:
            try:
                channel.flush()
            except OSError as error:
                self._note_transport_error(error)
            self._loop.watch(channel.socket, self._on_ready, write=bool(channel.unsent))
        while self._listening:
            try:
                message = channel.receive()
            except (EOFError, OSError) as error:
                self._note_transport_error(error)
                self._loop.forget(channel.socket)
                return
            if message is None:
                self._expect_message()  # Even part of a message shows that it is alive.
                return
            self._silence_timeout = self._launch.timeout + _HEARTBEAT_SLACK_S
            if message.kind in _AWAITING_OWNER:
                self._owes_message = False
                self._loop.clear_timer(self._on_silence)
            else:
                self._expect_message()
            if message.kind == MessageKind.STATUS:
                self.status = message.body
            self._on_message(message)
            if not (channel.has_read_ahead or to_the_end):
                return

    def _expect_message(self) -> None:
        """Restarts the silence deadline, unless the worker is the one waiting for its owner."""
        if self._owes_message:
            self._probe = None
            self._loop.set_deadline(self._on_silence, self._silence_timeout)

    def _sample_memory(self) -> None:
        self._memory.sample()
        self._loop.set_timer(self._sample_memory, _MEMORY_SAMPLE_S)

    def _note_transport_error(self, error: Exception) -> None:
        """Records a broken socket, and waits briefly for the exit status that explains it."""
        assert self._channel
        self._channel.unsent.clear()
        if self._transport_error is None:
            self._transport_error = f"{type(error).__name__}: {error}"
            self._loop.set_deadline(self._on_disconnect, _EXIT_AFTER_DISCONNECT_S)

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
            self._loop.set_deadline(self._on_silence, PROBE_S)
        else:
            facts = {"waited": f"{self._silence_timeout:g}", "activity": self._probe.describe()}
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
        self._loop.clear_timer(self._on_silence)
        self._loop.clear_timer(self._on_disconnect)
        self._loop.clear_timer(self._sample_memory)
        self._loop.forget(self._child.exited)
        self._loop.forget(self._channel.socket if self._channel else self._rendezvous.arrived)

    def _end_simulator(self) -> None:
        pid = self.status.simulator_pid
        if pid is not None and pid != self._ended_simulator:
            self._ended_simulator = pid
            system.kill_group(pid)
