"""The errors that simherd raises on purpose. Each message names the cause and the fix."""

from __future__ import annotations

from typing import Any

from mlagents_envs.exception import (
    UnityActionException,
    UnityEnvironmentException,
    UnitySideChannelException,
)

from simherd.cause import Cause


class SimherdError(Exception):
    """The base class of simherd's errors. The commands print these without a traceback."""


class SettingsError(SimherdError):
    """The config or the flags cannot be used."""


class RunError(SimherdError):
    """A run has failed. What it had learned is saved, as far as `what_next` says."""

    def __init__(self, cause: Cause, what_next: str | None = None) -> None:
        super().__init__(cause.report(what_next))
        self.cause = cause
        self.what_next = what_next

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.what_next)


class UsageError(SimherdError, ValueError):
    """A function was called with wrong arguments, or at the wrong time."""


class ExportError(UsageError):
    """A policy cannot be written as a model that Unity runs correctly."""


class ActionError(UsageError, UnityActionException):
    """The actions do not fit the step that they answer."""


class SideChannelError(SimherdError, UnitySideChannelException):
    """A side-channel message cannot be written or read."""


class EnvExitedError(SimherdError, UnityEnvironmentException):
    """A simulator or its worker ended, and the herd cannot go on."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(str(cause))
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause,)
