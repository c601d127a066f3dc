"""Reads files of JSON lines while other processes are still writing them."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class RecordFollower:
    """Parses each line once, as it shares its cores with what is being measured."""

    def __init__(self, folder: Path, pattern: str, kind_key: str) -> None:
        self._folder = folder
        self._pattern = pattern
        self._kind_key = kind_key
        self._offsets: defaultdict[Path, int] = defaultdict(int)
        self._by_kind: defaultdict[str, list[Record]] = defaultdict(list)

    def read(self, kind: str) -> list[Record]:
        """All so far of that kind, oldest first. `source` is added: the file's stem."""
        for path in self._folder.glob(self._pattern):
            if path.stat().st_size > self._offsets[path]:
                self._read_new_lines(path)
        return sorted(self._by_kind[kind], key=lambda record: record["time"])

    def _read_new_lines(self, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(self._offsets[path])
            *lines, unfinished = file.read().split(b"\n")
            self._offsets[path] = file.tell() - len(unfinished)
        for record in map(json.loads, lines):
            self._by_kind[record[self._kind_key]].append(record | {"source": path.stem})
