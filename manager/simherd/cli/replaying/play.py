"""Sends a simulator the commands of a recording, and notes how that ends."""

from __future__ import annotations

import logging
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from simherd.cause import Cause
from simherd.cli.replaying.compare import Difference, compare, fitted_actions, largest_values
from simherd.cli.replaying.stored import StoredFailure, StoredListener
from simherd.errors import SettingsError
from simherd.guarded_read import as_damage
from simherd.herd.adapter_herd import AdapterHerd
from simherd.herd.events import Event
from simherd.recording.answers import Answer, answer_of, answer_of_steps
from simherd.recording.format import Kind
from simherd.recording.reader import Command, Exchange
from simherd.specs import Array

_STEPS_AFTER_NOISE = 50
"""With rounding noise, a failure may come a little later than it did."""
_STILL_EXPLODED = 1e-3
_PROGRESS_S = 10.0
_Value = TypeVar("_Value")
_log = logging.getLogger(__name__)


@dataclass
class Attempt:
    """What one replay has shown."""

    reproduced: bool = False
    failed_at: int | None = None
    cause: Cause | None = None
    """None if the simulator did not fail, or if simherd could not see how."""
    first_difference: Difference | None = None
    departure: Difference | None = None
    """The first difference that is more than rounding noise."""
    unrecorded: dict[int, str] = field(default_factory=dict)
    """The steps that could not be sent as they were, with the class of the object at fault."""

    @property
    def outcome(self) -> str:
        if self.reproduced:
            return "reproduced"
        if self.failed_at:
            return "other-failure"
        return "diverged" if self.departure or self.unrecorded else "survived"


class Replay:
    """Plays one recording once, on a herd whose simulator waits for its first reset."""

    def __init__(
        self,
        failure: StoredFailure,
        herd: AdapterHerd,
        *,
        pause_before: int | None,
        editor_timeout: float | None,
    ) -> None:
        """`editor_timeout` tells a hang in the Editor, which the herd would wait for."""
        self._failure = failure
        self._herd = herd
        self._last_step = failure.recording.last_step
        self._pause_at = pause_before and max(1, self._last_step - pause_before + 1)
        self._editor_timeout = editor_timeout
        self._attempt = Attempt()
        self._event: Event | None = None
        self._asked: Answer = {}
        self._actions: Mapping[str, tuple[Array, Array]] = {}
        self._translator = herd.new_translator(0)

    def run(self) -> Attempt:
        attempt, end, step = self._attempt, self._failure.end, 0
        asked_last: Answer = {}
        told_at = time.monotonic()
        for exchange in self._failure.recording.exchanges():
            if not exchange.command:
                raise SettingsError(f"The recording lacks the command of step {exchange.step}.")
            step, asked_last = exchange.step, self._asked
            if not self._step(exchange, exchange.command):
                return attempt
            if time.monotonic() - told_at > _PROGRESS_S:
                told_at = time.monotonic()
                _log.info("Step %d of %d.", step, self._last_step)
        if end and not end.was_rejected and self._event and self._event.reply is None:
            # The simulator may have died while it waited for actions, which were never sent.
            has_noise = attempt.first_difference and not attempt.departure
            self._asked = asked_last
            for extra in range(step, self._last_step + _STEPS_AFTER_NOISE * bool(has_noise)):
                if not self._step(Exchange(extra + 1), Command([], dict(self._actions))):
                    break
        return attempt

    def _step(self, exchange: Exchange, command: Command) -> bool:
        """Returns False if the replay is over."""
        if exchange.step == self._pause_at:
            self._pause(exchange.step)
        if not self._send(command, exchange.step):
            return True
        answer = self._next_answer(exchange)
        if answer is None:
            return False
        if exchange.answer is not None:
            self._asked = recorded = self._renamed(exchange.answer)
            self._note(compare(exchange.step, recorded, answer))
            self._look_for_explosion(exchange.step, recorded, answer)
        return True

    def _renamed(self, by_behavior: dict[str, _Value]) -> dict[str, _Value]:
        """A lone behavior may have another name now, since that of an environment is its class."""
        present = self._event.specs if self._event else {}
        if len(present) == len(self._failure.recording.specs) == 1:
            return dict(zip(present, by_behavior.values(), strict=False))
        return by_behavior

    def _look_for_explosion(self, step: int, recorded: Answer, answer: Answer) -> None:
        """The trainer found that one, from all that it had seen. Here it must be told by size."""
        attempt, end = self._attempt, self._failure.end
        if not (end and end.was_rejected and step == self._last_step):
            return
        before = largest_values(recorded)
        exploded = max(before, key=before.__getitem__, default=("", ""))
        if largest_values(answer).get(exploded, 0) >= _STILL_EXPLODED * before.get(exploded, 1):
            attempt.reproduced, attempt.failed_at, attempt.cause = True, step, end.cause
        elif (
            attempt.departure and (attempt.departure.behavior, attempt.departure.sensor) == exploded
        ):
            # Any fix changes the values that had begun to grow. Chance does so from the start.
            attempt.departure = attempt.departure if attempt.departure.step == 1 else None

    def _send(self, command: Command, step: int) -> bool:
        """Returns False if the command had to be left out."""
        herd, event = self._herd, self._event
        herd.send_side_messages(0, command.side_messages)
        if event and command.request is not None and self._translator:
            from simherd.python_envs.recorded_requests import request_from

            with as_damage():
                request, unrecorded = request_from(command.request)
            if unrecorded:
                self._attempt.unrecorded[step] = unrecorded
            if request is None:
                return False
            self._translator.plain_request(request)
            herd.request([(event, request)], "step")
        elif event and command.actions is not None:
            self._actions, has_left = command.actions, self._attempt.first_difference is not None
            herd.act(
                event, fitted_actions(event, self._renamed(command.actions), self._asked, has_left)
            )
        else:
            herd.reset()
        return True

    def _next_answer(self, exchange: Exchange) -> Answer | None:
        """Returns None after a failure."""
        attempt, end, step = self._attempt, self._failure.end, exchange.step
        may_hang = end is not None and "hang" in end.cause.code and step >= self._last_step
        while events := self._herd.poll(self._editor_timeout if may_hang else None):
            for event in events:
                if event.cause and event.env_index in exchange.replaced_envs:
                    continue  # An earlier failure, which the worker outlived then too.
                if event.cause:
                    attempt.failed_at, attempt.cause = step, event.cause
                    attempt.reproduced = self._is_the_recorded(event.cause, step)
                    return None
                self._event = event
            if events[-1] is self._event:
                return self._answer_in(events[-1], step)
        attempt.reproduced, attempt.failed_at = True, step
        return None

    def _answer_in(self, event: Event, step: int) -> Answer:
        if event.reply is None or not self._translator:
            return answer_of_steps(event.steps, event.specs)
        results, _ = self._translator.plain_reply(bytes(event.reply))
        return answer_of((Kind.REPLY, step, results), self._translator.specs)

    def _is_the_recorded(self, cause: Cause, step: int) -> bool:
        end, is_at_the_end = self._failure.end, step >= self._last_step
        if end is None:  # In the trainer's process, it took the trainer along.
            return is_at_the_end
        if _signature(cause) == _signature(end.cause):
            # With the same answers, the same fault cannot come at another step.
            return step == self._last_step or self._attempt.first_difference is not None
        # simherd cannot see how a process ends that it has not started.
        was_unseen = isinstance(self._failure.launch.source, StoredListener)
        is_unseen = was_unseen or self._herd.is_started_by_user
        return is_at_the_end and is_unseen and _has_vanished(cause) and _has_vanished(end.cause)

    def _note(self, difference: Difference | None) -> None:
        attempt = self._attempt
        attempt.first_difference = attempt.first_difference or difference
        if difference and not difference.is_noise:
            attempt.departure = attempt.departure or difference

    def _pause(self, step: int) -> None:
        worker = self._herd.workers[0]
        pid = None if self._herd.is_started_by_user else worker.simulator_pid or worker.pid
        _log.info(
            "Holding before step %d of %d. Attach your debugger%s, set breakpoints, and then press "
            "Enter here.",
            step,
            self._last_step,
            f" to process {pid}" if pid else "",
        )
        if not sys.stdin.readline():
            _log.warning("There is no input to wait for, so the replay goes on.")


def _has_vanished(cause: Cause) -> bool:
    has_died = cause.signal or cause.exit_code or cause.transport_error
    return bool(has_died or "hang" in cause.code)


def _signature(cause: Cause) -> tuple[object, ...]:
    """An exception counts by its class, since its message and its line change with the code."""
    raised = re.findall(r"^([\w.]+)(?::|$)", cause.traceback or "", re.MULTILINE)
    return (
        cause.code,
        cause.signal,
        cause.exit_code,
        raised[-1:] if cause.code == "env-raises" else [],
    )
