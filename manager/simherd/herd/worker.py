"""The main program of a worker process."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pkgutil
import signal
import sys
import traceback
from typing import NoReturn, Protocol

from simherd.diagnosis.evidence import Evidence, Finding
from simherd.herd import system
from simherd.herd.channel import Kind
from simherd.herd.child import kill_all_children
from simherd.herd.environment import restore_python_path
from simherd.herd.owner import Dismissed, Owner, OwnerGone
from simherd.herd.rendezvous import reach_owner
from simherd.herd.source import Failure, Launch
from simherd.herd.system.process_limit import start_thread


class Host(Protocol):
    """What runs in a worker. It is made with the `Owner` as its only argument."""

    def run(self, launch: Launch) -> Failure:
        """Serves one simulator until that fails."""

    def close(self) -> None:
        """Ends the simulator, politely first."""


def main() -> NoReturn:
    # A handler, not SIG_IGN, which the simulator would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    faulthandler.enable()
    system.dump_stack_on_request()
    restore_python_path()
    with contextlib.suppress(OwnerGone):
        _serve(Owner(reach_owner()))
    _leave()


def _serve(owner: Owner) -> None:
    host: Host | None = None
    try:
        while True:
            launch: Launch = owner.wait_for(Kind.START).body
            try:
                if host is None:
                    # Until now, the end of the socket would have shown that the owner is gone.
                    if sys.platform != "win32":
                        _watch_lifeline()
                    host = pkgutil.resolve_name(launch.plan.host)(owner)
                failure = host.run(launch)
            except Exception as error:
                failure = Failure(_evidence_of(error, owner))
            # The worker stays until it is told to go: an exit could overtake this message.
            owner.send(Kind.FAILED, failure)
    except Dismissed:
        if host:
            host.close()


def _evidence_of(error: Exception, owner: Owner) -> Evidence:
    """As text, since the exception itself may not survive pickling."""
    if isinstance(error, Finding):
        return Evidence(
            process="worker", phase=owner.status.phase, symptom="finding", finding=error
        )
    return Evidence(
        process="worker",
        phase=owner.status.phase,
        symptom="exception",
        traceback="".join(traceback.format_exception(error)),
        facts={"error": traceback.format_exception_only(error)[-1].strip()},
    )


def _watch_lifeline() -> None:
    """Stdin is a pipe that only the owner holds open."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def leave_when_closed() -> None:
        os.read(lifeline, 1)
        _leave()

    start_thread(leave_when_closed)


def _leave() -> NoReturn:
    kill_all_children()
    system.end_own_family()
    os._exit(0)  # Interpreter shutdown would wait for an environment's threads.


if __name__ == "__main__":
    main()
