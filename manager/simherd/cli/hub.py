"""Uploads a run to the Hugging Face Hub as its ML-Agents pages expect it, and downloads one."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from simherd.cli import exit_codes
from simherd.errors import SettingsError, SimherdError
from simherd.files import CONFIGURATION_FILE, LOG_FOLDER
from simherd.recording.folder import FOLDER as RECORDINGS
from simherd.version import __version__

_CARD, _CONFIG = "README.md", "config.json"
_PRIVATE_LOGS = (RECORDINGS, "wandb", "wandb_id.txt")
"""Recordings may hold code and be huge. W&B's files name the account, and its run to resume."""
_CARD_TEXT = """
# {behavior}

This agent was trained with {trainer} by simherd, for Unity ML-Agents. To let it play in your game,
put `{behavior}.onnx` into the Model field of its Behavior Parameters. If the game is one of Unity's
examples, you can also watch it at https://huggingface.co/unity with the id `{repo_id}`.

To train it further:

```sh
mlagents-load-from-hf --repo-id={repo_id} --local-dir=results
mlagents-learn your-config.yaml --env=your-build --run-id={repo_name} --resume
```
"""
_log = logging.getLogger(__name__)


def parse_push(argv: list[str]) -> argparse.Namespace:
    parser = _parser("mlagents-push-to-hf", "Upload a run to the Hugging Face Hub.")
    parser.add_argument("--run-id", help="the run's name; without --local-dir, it is looked up")
    parser.add_argument("--local-dir", metavar="FOLDER", help="the run's folder")
    parser.add_argument("--commit-message", default="Push to Hub", metavar="TEXT")
    parser.add_argument(
        "--configfile-name",
        default=CONFIGURATION_FILE,
        metavar="NAME",
        help="the file in the run that holds its settings (default: %(default)s)",
    )
    parser.set_defaults(run_command=_push)
    return parser.parse_args(argv)


def parse_load(argv: list[str]) -> argparse.Namespace:
    parser = _parser("mlagents-load-from-hf", "Download a run from the Hugging Face Hub.")
    parser.add_argument(
        "--local-dir", default=".", metavar="FOLDER", help="the run becomes a folder in this one"
    )
    parser.set_defaults(run_command=_load)
    return parser.parse_args(argv)


def _parser(name: str, purpose: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(name, description=f"{purpose} This is simherd {__version__}.")
    parser.add_argument("--repo-id", required=True, metavar="USER/NAME", help="the repository")
    return parser


def _push(args: argparse.Namespace) -> int:
    name = _repository_name(args.repo_id)
    run = _run_folder(args)
    config = _read_config(run / args.configfile_name)
    if not (models := sorted(path.stem for path in run.glob("*.onnx"))):
        raise SettingsError(f"{run} has no model yet. Write one with: simherd export {run}")
    behaviors = config.get("behaviors") if isinstance(config.get("behaviors"), dict) else {}
    behavior = next((each for each in behaviors or () if each in models), min(models, key=len))
    trainer = ((behaviors or {}).get(behavior) or {}).get("trainer_type", "ppo")
    text = _CARD_TEXT.format(
        behavior=behavior, trainer=trainer, repo_id=args.repo_id, repo_name=name
    )
    with _explained(args.repo_id):
        from huggingface_hub import CommitOperationAdd, HfApi, ModelCard

        files: dict[str, Any] = {path.relative_to(run).as_posix(): path for path in _shared(run)}
        card = (
            ModelCard.load(files[_CARD]) if _CARD in files else ModelCard(f"---\n{{}}\n---{text}")
        )
        tags = [behavior, "deep-reinforcement-learning", "reinforcement-learning"]
        card.data["library_name"] = "ml-agents"
        card.data["tags"] = [
            *dict.fromkeys([*tags, f"ML-Agents-{behavior}", *(card.data.get("tags") or ())])
        ]
        files[_CARD], files[_CONFIG] = str(card).encode(), json.dumps(config, default=str).encode()
        api = HfApi()
        address = api.create_repo(args.repo_id, exist_ok=True)
        uploads = [CommitOperationAdd(path, content) for path, content in files.items()]
        api.create_commit(args.repo_id, uploads, commit_message=args.commit_message)
    _log.info("simherd has uploaded %d files of %s to %s", len(files), run, address)
    return exit_codes.DONE


def _load(args: argparse.Namespace) -> int:
    folder = Path(args.local_dir).expanduser() / _repository_name(args.repo_id)
    if _was_trained_here(folder):
        raise SettingsError(
            f"{folder} holds a run that was trained here, and the download would write over it. "
            "Choose another --local-dir."
        )
    with _explained(args.repo_id):
        from huggingface_hub import HfApi

        api = HfApi()
        # Without this question, a Hub that cannot be reached passes for a finished download.
        revision = api.model_info(args.repo_id).sha
        api.snapshot_download(args.repo_id, revision=revision, local_dir=folder)
    _log.info("simherd has downloaded %s to %s", args.repo_id, folder)
    return exit_codes.DONE


def _was_trained_here(folder: Path) -> bool:
    """Also true of a download that was resumed: its checkpoints are newer than their receipts."""
    receipts = folder / ".cache" / "huggingface" / "download"
    if not receipts.parent.exists():
        return (folder / LOG_FOLDER).exists()
    for checkpoint in folder.glob("*/*.pt"):
        receipt = receipts / f"{checkpoint.relative_to(folder)}.metadata"
        if not receipt.exists() or receipt.stat().st_mtime < checkpoint.stat().st_mtime:
            return True
    return False


def _repository_name(repo_id: str) -> str:
    if not (match := re.fullmatch(r"\w[\w.-]*/(\w[\w.-]*)", repo_id)):
        raise SettingsError(f"--repo-id takes USER/NAME, such as ada/ppo-Huggy, not {repo_id!r}.")
    return match[1]


def _run_folder(args: argparse.Namespace) -> Path:
    from simherd import defaults
    from simherd.checkpoints.results import find_run

    if args.local_dir is None and args.run_id and not Path(args.configfile_name).exists():
        return find_run(args.run_id, defaults.RESULTS_DIR)
    return Path(args.local_dir or ".").expanduser()


def _read_config(path: Path) -> dict[str, Any]:
    """It is not checked as settings, as it may name plug-ins that are not installed here."""
    from ruamel.yaml import YAML

    from simherd.settings.document import parse, read_text
    from simherd.settings.report import ConfigReport

    if not path.is_file():
        raise SettingsError(
            f"There is no {path}. Give --local-dir the run's own folder, such as results/NAME."
        )
    report = ConfigReport(str(path))
    parse(text := read_text(path, report), report)
    config = YAML(typ="safe").load(text)
    if not isinstance(config, dict):
        raise SettingsError(f"{path} holds no settings. Check --configfile-name.")
    return config


def _shared(folder: Path) -> Iterator[Path]:
    """Leaves out hidden files, links, and the private part of the logs."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (folder.name == LOG_FOLDER and path.name in _PRIVATE_LOGS):
            continue
        if path.is_symlink():
            _log.warning("%s is a link, and is not uploaded.", path)
        elif path.is_dir():
            yield from _shared(path)
        elif path.is_file():
            yield path


@contextlib.contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    if not importlib.util.find_spec("huggingface_hub"):
        raise SettingsError("This command needs simherd's extra `hub`: pip install huggingface_hub")
    try:
        yield
    except Exception as error:  # The library's errors, and those of its HTTP client, share no base.
        status = getattr(getattr(error, "response", None), "status_code", None)
        fix = "Check that, and try again."
        if status in (401, 403, 404):
            fix = (
                "Check --repo-id, and log in with `hf auth login`. An upload needs a token that "
                "may write."
            )
        raise SimherdError(
            f"The transfer of {repo_id} has failed: {error}\n  Fix: {fix}"
        ) from error
