"""Imitates the Unity Editor. Its buttons are lines on stdin, and it prints its state on stdout."""

import os
import queue
import sys
import threading

from unity_stub.play import Play, ProcessState


class Editor:
    """Runs one Play after another. Like Unity, it takes no command while a call is blocked."""

    def __init__(self, process: ProcessState) -> None:
        self._process = process
        self._commands: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._state = "stopped"
        self._play: Play | None = None

    def run(self) -> None:
        """Obey commands until `exit` or the end of stdin."""
        if self._process.options.play:
            self._commands.put("play")
        threading.Thread(target=self._read_commands, daemon=True).start()
        while (command := self._next_command()) != "exit":
            self._run_command(command)
        self._run_command("stop")

    def _read_commands(self) -> None:
        # Unbuffered: a thread that holds sys.stdin's lock would abort the interpreter's exit.
        with os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
            for line in lines:
                self._commands.put(line.decode(errors="replace").strip())
        self._commands.put("exit")

    def _next_command(self) -> str:
        while self._play is not None and self._state == "playing" and self._commands.empty():
            if not self._play.step():
                self._play = None
                self._enter("stopped")
        return self._commands.get()

    def _run_command(self, command: str) -> None:
        if command == "play" and self._play is None:
            self._play = Play.connect(self._process, self._process.options.editor_port)
            self._enter("inference" if self._play is None else "playing")
        elif command == "stop" and self._state != "stopped":
            if self._play is not None:
                self._play.stop()
                self._play = None
            self._enter("stopped")
        elif command == "pause" and self._state in ("playing", "inference"):
            self._enter("paused")
        elif command == "resume" and self._state == "paused":
            self._enter("inference" if self._play is None else "playing")
        elif command not in ("", "play", "stop", "pause", "resume"):
            self._process.log.write(f"{command!r} is none of: play, stop, pause, resume, exit")

    def _enter(self, state: str) -> None:
        self._state = state
        self._process.report.write_progress()
        print(state, flush=True)
