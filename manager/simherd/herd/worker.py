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

from simherd.diagnosis.evidence import Evidence, KnownFailure
from simherd.herd import system
from simherd.herd.channel import MessageKind
from simherd.herd.child import kill_all_children
from simherd.herd.environment import restore_python_path
from simherd.herd.owner import CloseRequested, OwnerConnection, OwnerGone
from simherd.herd.rendezvous import reach_owner
from simherd.herd.source import HostFailure, LaunchSpec
from simherd.herd.system.process_limit import start_thread
from simherd.herd.system.signal_mask import unblock_stop_signals


class Host(Protocol):
    """Serves one kind of environment in a worker. Its constructor takes the `OwnerConnection`."""

    def run(self, launch: LaunchSpec) -> HostFailure:
        """Serves one simulator until that fails."""

    def close(self) -> None:
        """Ends the simulator, politely first."""


def main() -> NoReturn:
    # A handler, not SIG_IGN, which the simulator would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    unblock_stop_signals()  # The simulator must not inherit a signal mask from Ray.
    faulthandler.enable()
    system.dump_stack_on_request()
    restore_python_path()
    with contextlib.suppress(OwnerGone):
        _serve(OwnerConnection(reach_owner()))
    _leave()


def _serve(owner: OwnerConnection) -> None:
    host: Host | None = None
    try:
        while True:
            launch: LaunchSpec = owner.wait_for(MessageKind.START).body
            try:
                if host is None:
                    # Until now, the end of the socket would have shown that the owner is gone.
                    if sys.platform != "win32":
                        _watch_lifeline()
                    host = pkgutil.resolve_name(launch.plan.host)(owner)
                failure = host.run(launch)
            except Exception as error:
                failure = HostFailure(_evidence_of(error, owner))
            # The worker stays until it is told to go: its exit could be noticed before this.
            owner.send(MessageKind.FAILED, failure)
    except CloseRequested:
        if host:
            host.close()


def _evidence_of(error: Exception, owner: OwnerConnection) -> Evidence:
    """Records an error as text, since the exception itself may not survive pickling."""
    if isinstance(error, KnownFailure):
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
    """Ends this worker when stdin closes. That is a pipe which only the owner holds open."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def leave_when_closed() -> None:
        os.read(lifeline, 1)
        _leave()

    start_thread(leave_when_closed)


def _leave() -> NoReturn:
    kill_all_children()
    system.end_own_group()
    os._exit(0)  # Interpreter shutdown would wait for an environment's threads.


if __name__ == "__main__":
    main()
