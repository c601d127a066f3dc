"""Reads Python tracebacks and stack dumps, as text: whose code failed, and where it stood."""

from __future__ import annotations

import builtins
import linecache
import re
import sysconfig
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALLED = ("site-packages", "dist-packages")
_FRAME = re.compile(r'(?m)^  File "(?P<file>.+)", line (?P<line>\d{1,9}),? in .*(?:\n    .*)*')
_SYSTEM_ERROR = re.compile(
    r".*?\[(Errno|WinError) -?\d+\]|[\w.]*MemoryError|psutil\.|.*?\b(CUDA|cuDNN|MPS)\b"
)
# A callback that cannot be called as it was given fails in the frame that calls it.
_CALLS_USERS_CODE = re.compile(r"\b(_?callback|on_(start|stats|event))\(")
_IMPORTS = re.compile(r"\n +(?:from|import) (?!simherd\b)(?P<library>\w+)")
_STACK_DUMP = re.compile(
    r"(?m)^(Fatal Python error|Windows fatal exception|(Current thread|Thread|Stack) .*first\)).*"
)
_STACK_LINES = 24
_HOST_CODE = re.compile(r"simherd.python_envs.")


def traceback_facts(traceback: str) -> dict[str, str]:
    """Whose fault the last exception is: `system_error`, `users_code`, `library`, or a `bug`."""
    last = traceback.rpartition("Traceback (most recent call last):")[2]
    frames = list(_FRAME.finditer(last))
    error = last[frames[-1].end() if frames else 0 :].strip()
    if _is_system_error(error):
        return {"system_error": "yes"}
    if not frames or error.startswith("simherd."):  # Those are raised on purpose.
        return {}

    files = [Path(frame["file"]) for frame in frames]
    ours = [index for index, file in enumerate(files) if file.is_relative_to(_PACKAGE)]
    if ours and (imported := _IMPORTS.search(frames[ours[-1]][0])):
        return {"library": imported["library"]}  # Wherever it is installed.
    # The frames above our first are only the script that called simherd.
    called = range(ours[0] if ours else 0, len(frames))
    if users := [frames[index] for index in called if _is_users(files[index])]:
        return {"users_code": f"{users[-1]['file']}, line {users[-1]['line']}"}
    if any(_CALLS_USERS_CODE.search(frames[index][0]) for index in ours):
        return {"users_code": "the callback that was passed to simherd"}
    if ours and ours[-1] == len(frames) - 1:
        return {"bug": "yes"}
    libraries = filter(None, map(_library_of, files[ours[-1] + 1 if ours else 0 :]))
    return {"library": next(libraries, "Python's standard library")}


def _is_system_error(error: str) -> bool:
    kind = getattr(builtins, re.split(r"[:\n]", error, maxsplit=1)[0], None)
    is_builtin = isinstance(kind, type) and issubclass(kind, OSError | KeyboardInterrupt)
    return is_builtin or bool(_SYSTEM_ERROR.match(error))


def _is_users(file: Path) -> bool:
    if not file.is_absolute():  # Frozen modules, generated methods and Cython have no real path.
        return file.name in ("<stdin>", "__main__") or file.name.startswith("<ipython")
    is_shipped = file.is_relative_to(_PACKAGE) or file.is_relative_to(_STANDARD_LIBRARY)
    return not is_shipped and not _library_of(file)


def _library_of(file: Path) -> str | None:
    for folder, name in zip(file.parts, file.parts[1:], strict=False):
        if folder in _INSTALLED:
            return name.removesuffix(".py")
    return None


def split_off_stack_dump(texts: list[str]) -> tuple[list[str], str | None]:
    """Separates what faulthandler dumped from what the process printed before."""
    for index, text in enumerate(texts):
        if found := _STACK_DUMP.search(text):
            dump = text[found.start() :].split("\nExtension modules:")[0]
            threads = dump.strip().split("\n\n")
            current = [part for part in threads if part.startswith("Current thread")]
            stack = _with_source((current or threads)[-1].splitlines()[:_STACK_LINES])
            return [*texts[:index], text[: found.start()], *texts[index + 1 :]], "\n".join(stack)
    return texts, None


def _with_source(stack: list[str]) -> list[str]:
    """Adds the text of the innermost line, and leaves out the frames that run a worker."""
    lines: list[str] = []
    for line in stack:
        frame = _FRAME.match(line)
        if frame and len(lines) > 1 and _HOST_CODE.search(frame["file"]):
            break
        lines.append(line)
        if frame and len(lines) == 2:
            source = linecache.getline(frame["file"], int(frame["line"])).strip()
            lines += [f"    {source[:200]}"] if source else []
    return lines
