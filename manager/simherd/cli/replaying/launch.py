"""Starts a recording's simulator anew, or the one that the user names in its place."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simherd import defaults
from simherd.cli.replaying.stored import (
    StoredFailure,
    StoredListener,
    StoredPlayer,
    StoredPython,
)
from simherd.errors import SettingsError
from simherd.herd.adapter_herd import AdapterHerd
from simherd.herd.source import Source
from simherd.python_envs.named_envs import call_pickled
from simherd.python_envs.sources import TrainingFactory
from simherd.settings.run import EnvSettings
from simherd.side_channels import IncomingMessage, SideChannel
from simherd.training.settings_checks import check_stored_program, is_python_env
from simherd.training.simulators import DiscardedStats, factory_for
from simherd.unity.sources import UnityEditor, UnityListener, UnityPlayer

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """What the user wants to be different from the recorded launch."""

    env: str | None
    env_args: Sequence[str] | None
    editor: bool
    editor_port: int | None
    in_process: bool
    runs_stored_code: bool
    timeout: float
    """It is infinite while a debugger may hold the simulator."""


class _DiscardedMessages(SideChannel):
    """Stands in for a side channel of the recorded run."""

    def on_message_received(self, msg: IncomingMessage) -> None:
        pass


class Launcher:
    """Chooses the simulator once, and starts it for each try."""

    def __init__(self, failure: StoredFailure, wanted: Replacement) -> None:
        self._launch = launch = failure.launch
        self._wanted = wanted
        self._home = failure.home
        # Relative paths in the recorded command start from the recorded folder.
        is_as_recorded = wanted.env is None and os.path.isdir(launch.folder)
        self.folder = Path(launch.folder if is_as_recorded else os.getcwd())
        self._sources: Sequence[Source | Callable[[], Any]]
        with contextlib.chdir(self.folder):
            if isinstance(launch.source, StoredPython):
                self._sources = self._factories(launch.source)
            else:
                self._sources = [self._unity_source(launch.source)]

    @property
    def is_editor(self) -> bool:
        return isinstance(self._sources[0], UnityEditor)

    def start(self) -> AdapterHerd:
        """Returns a herd whose one simulator has connected, and waits for its first reset."""
        launch, source, first = self._launch, self._launch.source, self._sources[0]
        stats = DiscardedStats()  # It still refuses a damaged message.
        ids = {uuid.UUID(bytes=each) for each in launch.channels}
        herd = AdapterHerd(
            self._sources,
            serves_requests=isinstance(source, StoredPython) and source.serves_requests,
            seed=launch.seed,
            side_channels=[
                stats if id_ == stats.channel_id else _DiscardedMessages(id_) for id_ in ids
            ],
            timeout=self._wanted.timeout,
            start_timeout=max(launch.start_timeout, self._wanted.timeout),
            max_lifetime_restarts=-1,
            threads_per_worker=launch.threads,
            envs_per_worker=len(self._sources),
            in_process=self._wanted.in_process,
            images=launch.images,
            record_limit=0,
        )
        try:
            if isinstance(first, UnityEditor):
                _log.info("Listening on port %d. Press Play in the Unity Editor.", first.port)
            elif isinstance(first, UnityListener):
                _log.info("Listening. Start the player with --mlagents-port %d.", first.port)
            herd.await_handshakes()
        except BaseException:
            herd.close()
            raise
        return herd

    def _unity_source(self, stored: StoredPlayer | StoredListener) -> Source:
        wanted = self._wanted
        if wanted.in_process or wanted.runs_stored_code or is_python_env(wanted.env):
            raise SettingsError(
                "This is a recording of Unity. Give --env a build, or use --editor. --in-process "
                "and --run-stored-code are for Python environments."
            )
        common = stored.model_dump(include={"num_areas", "float_image_order"})
        is_player = isinstance(stored, StoredPlayer)
        args = stored.args if isinstance(stored, StoredPlayer) else []
        env = wanted.env or (stored.env if isinstance(stored, StoredPlayer) else None)
        if env is None or wanted.editor:
            if wanted.env_args:
                raise SettingsError("--env-args needs --env, as simherd launches nothing here.")
            if args:
                _log.warning("The Editor does not get the player's arguments: %s", " ".join(args))
            if (
                isinstance(stored, StoredListener)
                and stored.kind == "listener"
                and not wanted.editor
            ):
                return UnityListener(wanted.editor_port or stored.port, **common)
            port = stored.port if stored.kind == "editor" else defaults.EDITOR_PORT
            return UnityEditor(wanted.editor_port or port, **common)
        if wanted.editor_port:
            _log.warning("--editor-port has no effect without --editor.")
        if is_player:
            stored_args = args if wanted.env_args is None else []
            self._check_program(env, stored_args)
        return UnityPlayer(
            env,
            args=args if wanted.env_args is None else wanted.env_args,
            no_graphics=isinstance(stored, StoredPlayer) and stored.no_graphics,
            **common,
        )

    def _factories(self, stored: StoredPython) -> list[Callable[[], Any]]:
        wanted = self._wanted
        is_for_unity = wanted.editor or wanted.editor_port or wanted.env_args
        if is_for_unity or (wanted.env and not is_python_env(wanted.env)):
            raise SettingsError(
                "This is a recording of a Python environment. --env takes gym:ID or "
                "py:MODULE:FUNCTION for it. For a debugger, use --in-process."
            )
        if wanted.runs_stored_code and wanted.env:
            raise SettingsError("--run-stored-code and --env exclude each other. Remove one.")
        if wanted.runs_stored_code and stored.pickled:
            copies: list[Callable[[], Any]] = [
                functools.partial(call_pickled, each, stored.registrations, stored.import_folder)
                for each in stored.pickled
            ]
            if stored.separates_teams:
                return [TrainingFactory("the stored function", each, None) for each in copies]
            return copies
        if not (env := wanted.env or stored.env):
            how = (
                "The recording holds a copy. If you trust this file, add --run-stored-code. Or "
                if stored.pickled
                else "So "
            )
            raise SettingsError(
                f"The environment was built by a function that cannot be imported by name. {how}"
                "name one that builds the same: --env py:MODULE:FUNCTION"
            )
        folder = (
            None if wanted.env or not os.path.isdir(stored.import_folder) else stored.import_folder
        )
        with contextlib.chdir(folder or os.getcwd()):
            self._check_program(env, ())
        if not (factory := factory_for(env, folder)):
            raise SettingsError(f"The recording names {env}, which is no Python environment.")
        # A plain function leaves each team its own agent ids, as the recorded one did.
        return [factory if stored.separates_teams else functools.partial(factory)] * stored.count

    def _check_program(self, env: str, args: Sequence[str]) -> None:
        settings = EnvSettings.model_construct(env_path=env, env_args=tuple(args))
        check_stored_program(self._home, settings, is_named=self._wanted.env is not None)
