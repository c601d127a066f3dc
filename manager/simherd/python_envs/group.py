"""The environments of one worker, and what happens when one of them raises."""

from __future__ import annotations

import contextlib
import logging
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from simherd.cause import Phase
from simherd.diagnosis.evidence import Evidence, KnownFailure
from simherd.herd.channel import MessageKind
from simherd.herd.source import Sender
from simherd.python_envs.sources import PythonSettings, name_of, require_environment

ENV_ERRORS = (Exception, SystemExit)
"""Whatever an environment may raise that is its own failure."""
_MOST_WARNINGS = 50
_OUR_CODE = str(Path(__file__).parent)


class EnvFailed(BaseException):
    """An environment has failed, and ends its worker. Passes through any `except Exception`."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence


class EnvGroup:
    """Builds, replaces and closes the environments of one worker."""

    def __init__(self, settings: PythonSettings, owner: Sender) -> None:
        self.envs: list[Any] = []
        self._settings = settings
        self._owner = owner
        self._warned: set[str] = set()

    def build_all(self) -> None:
        register(self._settings.registrations)
        for index in range(len(self._settings.factories)):
            self.envs.append(self._build(index))

    def replace(self, index: int, error: BaseException, phase: Phase) -> None:
        """Rebuilds one environment after `error`. If it is the only one, the worker is replaced."""
        evidence = evidence_of(error, phase)
        if len(self.envs) == 1:
            raise EnvFailed(evidence)
        self._owner.send(MessageKind.ENV_FAILED, (index, evidence))
        _close(self.envs[index])
        self.envs[index] = None
        self.envs[index] = self._build(index)

    def warn(self, text: str) -> None:
        """Tells the user, once. The limit is for an environment that invents ever new keys."""
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            self._owner.send(MessageKind.NOTICE, (logging.WARNING, text))

    def close(self) -> None:
        while self.envs:
            _close(self.envs.pop())

    def _build(self, index: int) -> Any:
        try:
            factory = self._settings.factories[index]
            # Each environment gets its own copy of what the function has captured.
            factory = pickle.loads(factory) if isinstance(factory, bytes) else factory
            env = factory()
            require_environment(env, name_of(factory))
            if any(_core(env) is _core(other) for other in self.envs):
                raise KnownFailure(
                    "factory-not-callable",
                    f"{name_of(factory)} returned the same environment twice.",
                    "Build a new environment inside the function.",
                )
        except ENV_ERRORS as error:
            raise EnvFailed(evidence_of(error, "launch")) from None
        return env


def evidence_of(error: BaseException, phase: Phase) -> Evidence:
    """Records an environment's error as text, since an exception may not survive pickling."""
    if isinstance(error, getattr(sys.modules.get("bdb"), "BdbQuit", ())):
        raise error  # Someone has typed `quit` in the debugger.
    if isinstance(error, KnownFailure):
        return Evidence(process="worker", phase=phase, symptom="finding", finding=error)
    evidence = Evidence(
        process="worker", phase=phase, symptom="exception", traceback=users_traceback(error)
    )
    if isinstance(error, SystemExit):
        evidence.symptom = "exit"
        evidence.returncode = error.code if isinstance(error.code, int) else int(bool(error.code))
    else:
        described = "".join(traceback.format_exception_only(error)).strip()
        evidence.facts = {"env_error": described.partition("\n")[0][:300]}
    return evidence


def users_traceback(error: BaseException) -> str:
    """Formats a traceback without the frames through which simherd called the environment."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OUR_CODE):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def register(registrations: Sequence[bytes]) -> None:
    """Adds pickled entries to Gymnasium's registry."""
    if registrations:
        from gymnasium import registry

        for pickled in registrations:
            with contextlib.suppress(Exception):  # If it is needed, `make` says it is missing.
                spec = pickle.loads(pickled)
                registry[spec.id] = spec


def _core(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _close(env: Any) -> None:
    close: Callable[[], None] = getattr(env, "close", lambda: None)
    try:
        close()
    except ENV_ERRORS:
        traceback.print_exc()  # Into the worker's log: closing must not hide an earlier error.
