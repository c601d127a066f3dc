"""A sweep's folder: claiming it, checking a resume, and leaving the winner there."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from simherd.checkpoints.results import is_used, locked, move_run_aside
from simherd.cli.sweeping.job import run_folder
from simherd.cli.sweeping.ledger import Ledger, Trial
from simherd.cli.sweeping.space import Space, leaves
from simherd.errors import SettingsError
from simherd.files import LOG_FOLDER, SWEEP_FILE, write_atomically
from simherd.settings import RunSettings, dump_yaml

BEST_SETTINGS = "best.yaml"
_CONFIG_COPY = "config.yaml"
_MAY_CHANGE = (
    "checkpoint_settings.run_id",
    "checkpoint_settings.results_dir",
    "torch_settings.",
    "debug",
    "env_settings.base_port",
    "env_settings.timeout_wait",
    "env_settings.max_lifetime_restarts",
    "env_settings.restarts_",
    "simherd.start_timeout",
    "simherd.checkpoint_minutes",
    "simherd.ray",
    "simherd.collectors",
)


def plan_of(space: Space, episodes: int) -> dict[str, str]:
    """What decides the scores, and so must stay the same on a resume."""
    settings = {path: json.dumps(value) for path, value in leaves(space.first.to_dict())}
    plan = {path: value for path, value in settings.items() if not path.startswith(_MAY_CHANGE)}
    tried = {f"--try {each.key}": each.text for each in space.dimensions}
    return tried | {"--episodes": str(episodes)} | plan


@contextlib.contextmanager
def open_sweep(
    folder: Path, space: Space, new: Ledger, *, as_given: RunSettings
) -> Iterator[Ledger]:
    """Locks the folder. The settings `as_given` say whether to resume, or to start again."""
    is_sweep = (folder / SWEEP_FILE).exists()
    if as_given.checkpoint_settings.resume and not is_sweep:
        raise SettingsError(
            f"--resume continues a sweep, but there is none in {folder}. Check --run-id and "
            "--results-dir."
        )
    with contextlib.ExitStack() as held:
        held.enter_context(locked(folder))
        ledger = new
        if is_sweep and as_given.may_resume:
            ledger = Ledger.read(folder)
            _require_same_plan(ledger, new, space, folder)
        elif is_used(folder) and not as_given.checkpoint_settings.force:
            first = (
                "Continue it with --resume (before any --env-args), move" if is_sweep else "Move"
            )
            raise SettingsError(
                f"{folder} holds a {'sweep' if is_sweep else 'run'} already. {first} it aside with "
                "--force, or choose another --run-id."
            )
        elif is_used(folder):
            config = space.args.config and space.args.config.absolute()
            moved = move_run_aside(folder, held)
            if config and config.is_relative_to(folder.absolute()):  # Such as its best.yaml.
                space.args.config = moved / config.relative_to(folder.absolute())
        if config := space.args.config:  # Later trials must not see later edits.
            space.args.config = folder / LOG_FOLDER / _CONFIG_COPY
            write_atomically(space.args.config, config.read_bytes())
        ledger.write(folder)
        yield ledger


def _require_same_plan(stored: Ledger, new: Ledger, space: Space, folder: Path) -> None:
    for key in (*new.plan, *stored.plan):
        before, now = (ledger.plan.get(key, "not given") for ledger in (stored, new))
        if before != now:
            raise SettingsError(
                f"The sweep in {folder} cannot be resumed with other settings: {key} was {before}, "
                f"and is now {now}. Choose another --run-id, or add --resume to its own command: "
                f"{stored.command}"
            )
    for number, trial in enumerate(stored.trials, 1):
        if trial.number != number or not space.allows(trial.values):
            raise SettingsError(
                f"{folder / SWEEP_FILE} is damaged: {trial.name} is not one of this sweep's "
                "trials. Start again with --force, which moves the sweep aside."
            )


def leave_winner(folder: Path, winner: Trial, settings: RunSettings) -> list[Path]:
    """Writes best.yaml, and copies the models of the winner's best seed. Returns those files."""
    run = settings.checkpoint_settings
    elsewhere = run.model_copy(update={"run_id": f"{run.run_id}-best"})
    text = dump_yaml(settings.model_copy(update={"checkpoint_settings": elsewhere}))
    write_atomically(folder / BEST_SETTINGS, text.encode())
    scores = {seed: each.score for seed, each in winner.runs.items() if each.score is not None}
    source = run_folder(folder, winner, max(scores, key=scores.__getitem__))
    models = [model for model in sorted(source.glob("*.onnx")) if model.with_suffix("").is_dir()]
    for model in models:
        write_atomically(folder / model.name, model.read_bytes())
    return [folder / BEST_SETTINGS, *(folder / model.name for model in models)]
