"""`EnvManager`: many simulators, each in its own worker, behind one `poll`."""

from __future__ import annotations

import contextlib
import math
import os
import pkgutil
import secrets
import shutil
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from mlagents_envs.base_env import ActionTuple, BehaviorSpec

from simherd import defaults
from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import EnvExitedError, UsageError
from simherd.guarded_read import MIB
from simherd.herd.deadline import Deadline
from simherd.herd.descriptors import reserve_descriptors
from simherd.herd.event_loop import EventLoop
from simherd.herd.events import Event, EventKind
from simherd.herd.journal import Journal
from simherd.herd.restart_budget import RestartBudget
from simherd.herd.side_channel_router import SideChannelRouter
from simherd.herd.slot import CLOSE_WAIT_S, SharedState, WorkerInfo, WorkerSlot
from simherd.herd.source import LaunchSpec, SideChannelLike, Source
from simherd.herd.system.limits import usable_cpus
from simherd.herd.system.process_limit import reserve_processes
from simherd.recording.folder import FOLDER
from simherd.recording.recorder import HerdRecordings
from simherd.specs import ImageFormat

_AS_SOURCES = "simherd.python_envs.sources:as_sources"
_START_TIMEOUT_FACTOR = 5
_FEWEST_LAUNCHES_AT_ONCE = 8
_LAUNCH_WAVE_S = 1.0


class EnvManager:
    """Runs one simulator for each source, and replaces those that fail.

    Args:
        sources: Each a Unity source, or a function of no arguments that returns a `gymnasium.Env`
            or a `BaseEnv`. The same source may be given many times.
        seed: Worker i starts with `seed + i`, and every replacement with a seed not used before.
        side_channels: Shared by all workers. A source may have channels of its own.
        timeout: Seconds that a simulator may stay silent; None for no limit.
        start_timeout: Seconds that a start may take. By default `timeout`, and up to five times
            that while the player's log keeps growing.
        max_lifetime_restarts: For each worker; then it is retired. -1 for no limit.
        restarts_rate_limit_n: More restarts than this of one worker within
            `restarts_rate_limit_period_s` are delayed. -1 for no limit.
        threads_per_worker: For the numeric libraries of each worker and its simulator. One
            number, or one for each source.
        envs_per_worker: How many Gymnasium environments share a worker. They are the agents of
            one behavior there, and an exception in one replaces only that one.
        in_process: Runs Python environments in this process, inside `poll`, for a debugger.
            Nothing is pickled then, and no timeout applies.
        images: `"uint8"` gives compressed images as bytes where that loses nothing.
        log_dir: For logs and events.jsonl. By default a temporary folder, which is removed on
            closing unless something failed.
        first_worker_id: For one of several herds in a run, so that ids, ports and log files
            differ. Seeds count from `seed` all the same.
        record_limit: The MiB that each simulator's recording may take in `log_dir`. It is kept if
            the simulator fails, for `simherd replay`. 0 records nothing.

    Raises:
        EnvExitedError: If a source cannot possibly start, such as a path with no player.
    """

    _serves_requests = False
    _most_at_first: int | None = None
    """If set, the sources after that many stay dormant."""

    def __init__(
        self,
        sources: Iterable[Source | Callable[[], Any]],
        *,
        seed: int | None = None,
        side_channels: Sequence[SideChannelLike] = (),
        timeout: float | None = defaults.TIMEOUT_WAIT,
        start_timeout: float | None = None,
        max_lifetime_restarts: int = defaults.MAX_LIFETIME_RESTARTS,
        restarts_rate_limit_n: int = defaults.RESTARTS_RATE_LIMIT_N,
        restarts_rate_limit_period_s: float = defaults.RESTARTS_RATE_LIMIT_PERIOD_S,
        threads_per_worker: int | Sequence[int] = defaults.THREADS_PER_WORKER,
        envs_per_worker: int = defaults.ENVS_PER_WORKER,
        in_process: bool = False,
        images: ImageFormat = "float32",
        log_dir: str | os.PathLike[str] | None = None,
        first_worker_id: int = 0,
        record_limit: float = defaults.RECORD_LIMIT_MIB,
    ) -> None:
        try:
            sources = _as_sources(sources, envs_per_worker, in_process, self._serves_requests)
        except KnownFailure as failure:
            raise EnvExitedError(cause_of(failure, "worker", "launch")) from None
        threads = _checked_threads(threads_per_worker, len(sources))
        self.timeout = timeout = math.inf if timeout is None else timeout
        quiet_start_timeout = timeout if start_timeout is None else start_timeout
        start_timeout = timeout * _START_TIMEOUT_FACTOR if start_timeout is None else start_timeout
        if not (timeout > 0 and start_timeout > 0):
            raise UsageError("timeout and start_timeout must be above 0; None means no limit.")
        if images not in ("float32", "uint8"):
            raise UsageError(f'images must be "float32" or "uint8", not {images!r}.')
        if first_worker_id < 0:
            raise UsageError(f"first_worker_id must be 0 or more, not {first_worker_id}.")
        if not (
            isinstance(record_limit, int | float)
            and 0 <= record_limit <= defaults.MOST_RECORDED_MIB
        ):
            raise UsageError(
                f"record_limit must be from 0 to {defaults.MOST_RECORDED_MIB} MiB, not "
                f"{record_limit!r}."
            )
        self._first_id = first_worker_id
        numbered = enumerate(sources, first_worker_id)
        router = SideChannelRouter(
            {id_: [*side_channels, *each.side_channels] for id_, each in numbered}
        )
        try:
            plans = [source._plan() for source in sources]
            starting = plans[: self._most_at_first]
            reserve_descriptors(len(starting))
            reserve_processes(sum(not plan.in_process for plan in starting))
        except KnownFailure as failure:
            raise EnvExitedError(cause_of(failure, "simulator", "launch")) from None

        self.seed = secrets.randbelow(defaults.RANDOM_SEED_RANGE) if seed is None else int(seed)
        self.log_dir = Path(log_dir or tempfile.mkdtemp(prefix="simherd-")).absolute()
        self.log_dir.mkdir(parents=True, exist_ok=True)
        recordings = None
        if record_limit:
            limit = round(record_limit * MIB)
            recordings = HerdRecordings(self.log_dir / FOLDER, limit, len(starting), os.getcwd())
        journal = Journal(self.log_dir)
        self._shared = SharedState(len(sources), EventLoop(), router, journal, recordings)
        self._slots = [
            WorkerSlot(
                source,
                LaunchSpec(
                    plan=plan,
                    worker_id=first_worker_id + index,
                    seed=self.seed + index,
                    log_dir=self.log_dir,
                    timeout=timeout,
                    start_timeout=start_timeout,
                    quiet_start_timeout=quiet_start_timeout,
                    images=images,
                ),
                threads[index],
                RestartBudget(
                    max_lifetime_restarts, restarts_rate_limit_n, restarts_rate_limit_period_s
                ),
                self._shared,
            )
            for index, (source, plan) in enumerate(zip(sources, plans, strict=True))
        ]
        for slot in self._slots[len(starting) :]:
            slot.make_dormant()
        temporary = None if log_dir else self.log_dir
        self._shut_down = weakref.finalize(
            self, _shut_down, self._slots, self._shared, temporary, os.getpid()
        )
        try:
            self._start_workers()
        except BaseException:
            self.close()
            raise

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        """Every behavior that any simulator has shown so far."""
        return dict(self._shared.agreement.specs)

    @property
    def versions(self) -> Mapping[str, str]:
        """Unity's `package` and `communicator`, once a simulator has connected."""
        return dict(self._shared.agreement.identity)

    @property
    def workers(self) -> list[WorkerInfo]:
        """The state of each worker, as of the last `poll`."""
        return [slot.info for slot in self._slots if not slot.is_dormant]

    def poll(self, timeout: float | None = None) -> list[Event]:
        """Whatever is ready. Blocks until something is, `timeout` seconds pass, or `wake`.

        Raises:
            EnvExitedError: After an event whose outcome was `FATAL`.
            UsageError: If it could only wait forever, as every step is still unanswered.
        """
        self._require_open()
        shared = self._shared
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if shared.fatal and not shared.events:
            raise EnvExitedError(shared.fatal)
        while True:
            is_stuck = timeout is None and all(s.unanswered or s.retired for s in self._slots)
            is_ready = shared.events or shared.loop.woken
            remaining = 0.0 if is_ready or is_stuck else deadline - time.monotonic()
            shared.loop.wait(remaining)
            if shared.events or shared.loop.woken or (remaining <= 0 and not is_stuck):
                break
            # One may just have died, with its event still to come.
            if is_stuck and all(slot.unanswered or slot.retired for slot in self._slots):
                raise UsageError(
                    "poll() would wait forever: every simulator is waiting for actions. Answer "
                    "each STEP event with act(), even one with no deciding agents."
                )
        shared.loop.woken = False
        shared.router.deliver()
        events, shared.events = shared.events, []
        return events

    def act(self, event: Event, actions: Mapping[str, ActionTuple]) -> None:
        """Answers one STEP event; after that worker's death or reset this does nothing.

        Each behavior takes one row for each deciding agent. One left out acts with zeros.
        """
        self._require_open()
        if event.kind is not EventKind.STEP:
            raise UsageError(f"Only a STEP event can be answered, not {event.kind.name}.")
        self._slots[event.worker_id - self._first_id].act(event, actions)

    def reset(self, worker_id: int | None = None) -> None:
        """Starts new episodes in one simulator or in all. Their next events are `first`."""
        self._require_open()
        chosen = [slot for slot in self._slots if worker_id in (None, slot.id)]
        if not chosen:
            raise UsageError(f"There is no worker {worker_id}; this herd has {len(self._slots)}.")
        for slot in chosen:
            slot.reset()

    def wake(self) -> None:
        """Makes the running or next `poll` return. Safe in a signal handler or another thread."""
        self._shared.loop.wake()

    def close(self) -> None:
        """Asks the simulators to quit, and kills those that do not. Never raises."""
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _reject(self, event: Event, failure: KnownFailure) -> None:
        """In place of `act`: ends this simulator for what it sent. Its exit event follows."""
        self._slots[event.worker_id - self._first_id].reject(event, failure)

    def _hold_launches(self, holds: bool) -> None:
        self._shared.holds_launches = holds

    def _name_lesson(self, lesson: str | None) -> None:
        """Names, for the reports of failures, the lesson that the side channels now describe."""
        self._shared.lesson = lesson

    def _require_open(self) -> None:
        if not self._shut_down.alive:
            raise UsageError("This EnvManager is closed.")

    def _start_workers(self) -> None:
        shared = self._shared
        listeners = [slot for slot in self._slots if slot.started_by_user]
        for slot in listeners:
            slot.start()
        launched = (slot for slot in self._slots if not (slot.started_by_user or slot.is_dormant))
        _launch_in_waves(deque(launched), shared)
        # Unity dials once. So the ports must be open before the caller goes on to start it.
        while not shared.fatal and any(slot.worker and not slot.info.port for slot in listeners):
            shared.loop.wait(math.inf)
        if listeners and shared.fatal:
            raise EnvExitedError(shared.fatal)


def _launch_in_waves(queued: deque[WorkerSlot], shared: SharedState) -> None:
    """Starts workers a few at a time, as players that all load at once run into their timeouts."""
    if shared.holds_launches:
        shared.loop.set_timer(lambda: _launch_in_waves(queued, shared), _LAUNCH_WAVE_S / 10)
        return
    for _ in range(min(len(queued), max(_FEWEST_LAUNCHES_AT_ONCE, usable_cpus()))):
        if shared.fatal:
            return
        queued.popleft().start()
    if queued:
        shared.loop.set_timer(lambda: _launch_in_waves(queued, shared), _LAUNCH_WAVE_S)


def _shut_down(
    slots: list[WorkerSlot], shared: SharedState, temporary: Path | None, owner_pid: int
) -> None:
    if os.getpid() != owner_pid:  # A fork that exits must not take its parent's workers along.
        return
    shared.loop.clear_timers()
    workers = [slot.worker for slot in slots if slot.worker]
    try:
        for worker in workers:
            worker.ask_to_close()
        Deadline(CLOSE_WAIT_S).wait_until(
            lambda: not any(worker.is_closing for worker in workers), shared.loop.wait
        )
    finally:
        for worker in workers:
            worker.close()
        for slot in slots:
            slot.worker = slot.unanswered = None
            slot.recording.discard()
        if shared.recordings:
            with contextlib.suppress(OSError):  # It stays if it holds a failure.
                shared.recordings.folder.rmdir()
        shared.loop.close()
        if temporary and not shared.journal.has_exits:
            shutil.rmtree(temporary, ignore_errors=True)


def _as_sources(given: Iterable[object], *options: object) -> list[Source]:
    example = 'EnvManager([UnityPlayer("Build/Game")] * 4), or EnvManager([make_env] * 4)'
    if isinstance(given, Source | str) or not isinstance(given, Iterable):
        raise UsageError(f"EnvManager takes a list with one source for each worker: {example}")
    if not (listed := list(given)):
        raise UsageError(f"EnvManager needs at least one source: {example}")
    # Imported by name, as hosts are, so that this layer need not know the kinds of source.
    sources: list[Source] = pkgutil.resolve_name(_AS_SOURCES)(listed, *options)
    return sources


def _checked_threads(threads: int | Sequence[int], workers: int) -> list[int]:
    each = list(threads) if isinstance(threads, Sequence) else [threads] * workers
    if len(each) != workers or not all(isinstance(count, int) and count > 0 for count in each):
        raise UsageError(
            f"threads_per_worker must be a whole number above 0, or {workers} of them, not "
            f"{threads!r}."
        )
    return each
