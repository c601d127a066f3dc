"""What every benchmark's command shares: its common flags, its tables and its exit code."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.trainers import Trainer, official_trainer


class Bar(NamedTuple):
    """One measured figure, the limit that it must meet, and whether it does."""

    what: str
    measured: str
    bar: str
    met: bool


def new_parser(
    module: str, description: str | None, has_peer: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if has_peer:
        parser.add_argument(
            "--peer",
            type=Path,
            default=os.environ.get("SIMHERD_PEERS") or None,
            metavar="DIR",
            help="made by `install-peers DIR --trainer` (default: $SIMHERD_PEERS)",
        )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    return parser


def required_peer(parser: argparse.ArgumentParser, folder: Path | None) -> Trainer:
    if folder is None:
        parser.error("give --peer DIR, or set SIMHERD_PEERS")
    peer = official_trainer(folder)
    if not peer.program.exists():
        parser.error(f"there is no {peer.program}; run `install-peers {folder} --trainer`")
    return peer


def positive_int(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {number}")
    return number


def note(text: str) -> None:
    """Progress goes to stderr, so that stdout is only Markdown."""
    print(text, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |")
    print()


def conclude(bars: Sequence[Bar], figures: Mapping[str, Any], json_file: Path | None) -> int:
    """Prints the bars, writes the figures, and returns the exit code."""
    if bars:
        print_table(
            ["Check", "Measured", "Bar", "Result"],
            [(*bar[:3], "met" if bar.met else "**not met**") for bar in bars],
        )
    if json_file:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        content = {**figures, "bars": [bar._asdict() for bar in bars]}
        json_file.write_text(json.dumps(content, indent=2) + "\n")
    return 0 if all(bar.met for bar in bars) else 1
