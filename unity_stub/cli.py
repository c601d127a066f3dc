"""The `unity-stub` executable."""

import os
import signal
import sys
import time
from collections.abc import Sequence

from unity_stub.editor import Editor
from unity_stub.faults import Faults, claim, sleep_forever
from unity_stub.options import parse_options
from unity_stub.play import Play, ProcessState
from unity_stub.player_log import PlayerLog
from unity_stub.report import Report


def main(argv: Sequence[str] | None = None) -> int:
    """Run as a player or as the Editor, and return the exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    options = parse_options(arguments)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a player prints no Python traceback

    # The Editor's stdout carries its state and nothing else.
    console = sys.stderr if options.editor and options.log_file is None else sys.stdout
    with PlayerLog(options.log_file, console) as log, Report(options.report) as report:
        report.write(
            "start", pid=os.getpid(), ppid=os.getppid(), argv=arguments, environment={**os.environ}
        )
        armed = options.fault_once is None or claim(options.fault_once)
        process = ProcessState(
            options, log, report, Faults(options.faults if armed else (), log, report)
        )
        log.write_startup(options.scene, graphics=not options.no_graphics)
        _assets = b"\1" * (options.memory << 20)
        time.sleep(options.start_delay)
        if options.editor:
            Editor(process).run()
        else:
            _run_player(process)
        log.write_shutdown()
        report.write_exit(code=0)
    return 0


def _run_player(process: ProcessState) -> None:
    port = process.options.port
    play = None if port is None else Play.connect(process, port)
    if play is None:
        sleep_forever()  # without a trainer a player carries on alone, and never reconnects
    while play.step():
        pass
