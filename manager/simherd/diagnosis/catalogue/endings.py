"""The ways in which a process ends, for when no other row has a deeper explanation."""

from __future__ import annotations

from dataclasses import replace

from simherd.cause import Process
from simherd.diagnosis.signatures import (
    KILLS,
    OURS,
    SIMULATOR,
    KnownCause,
    Restart,
    Signature,
)

_RAISE_CPU_TIME = "Raise the limit (`ulimit -t unlimited`), or the job's."
_PYTHON_ERROR_FIX = "The report says whose code raised it. Only if that is simherd's is it a bug."
_GPU_ERROR = r"CUDA error|CUDNN_STATUS_"
LATE_GPU_ERROR_FIX = (
    "CUDA reports a fault late, so the traceback may point past it. To see the line, run again "
    "with CUDA_LAUNCH_BLOCKING=1, or on the CPU. A failed assertion before this report usually "
    "means an index out of range. `simherd doctor` tests the card."
)


def _python_error_signatures(processes: tuple[Process, ...]) -> tuple[Signature, ...]:
    fixes = {
        "bug": "The traceback ends inside simherd, so this is a bug: please report it.",
        "users_code": "Look at {users_code}, which is not part of simherd.",
        "system_error": "The system or a device refused, as the error says. Check the file or "
        "resource that it names; `simherd doctor` checks the machine.",
        "library": "The error comes from {library}. `simherd doctor` checks the install. If that "
        "is sound and no plug-in of yours is involved, please report the traceback.",
        None: "See the error and its traceback.",
    }
    summary = "The {process} raised {error}"
    raised = Signature(summary, symptoms=("exception",), processes=processes)
    return (
        replace(raised, fix=LATE_GPU_ERROR_FIX, marker=_GPU_ERROR, fact="system_error"),
        *(replace(raised, fix=fix, fact=fact) for fact, fix in fixes.items()),
    )


CAUSES = (
    KnownCause(
        "sim-quit",
        "The simulator quit on purpose: Stop in the Editor, a closed window or Application.Quit.",
        "If that was not intended, look for a call to Application.Quit or a closed window.",
        Restart.HELPS,
        (
            Signature(
                "The simulator quit on purpose, and then crashed while shutting down.",
                symptoms=("quit",),
                fact="crashed",
            ),
            Signature("The simulator quit on purpose; it did not crash.", symptoms=("quit",)),
            Signature(
                "The script {wrapper} {ended} before any player had connected.",
                "The script must last as long as the player: start the player with `exec`, not in "
                "the background. If it does, look for a call to Application.Quit.",
                statuses=(0,),
                phases=("launch",),
                fact="wrapper",
                unless=("crashed",),
                ran_before=False,
            ),
            Signature(
                "The simulator {ended}: it quit on purpose, and did not crash.",
                statuses=(0,),
                processes=SIMULATOR,
                unless=("crashed",),
            ),
        ),
    ),
    KnownCause(
        "sim-crash",
        "A native crash in the engine, a driver or a plugin.",
        "See the top frames in the log. Update the plugin or driver named there, or Unity.",
        Restart.HELPS,
        (
            Signature(
                "The simulator crashed in the native library {plugin}, and {ended}.",
                "Update or remove the plugin that {plugin} belongs to, and check what the scripts "
                "pass to it.",
                fact="plugin",
            ),
            Signature(
                "The simulator crashed in the graphics driver ({driver}), and {ended}.",
                "Update the graphics driver. If no agent has a camera, --no-graphics avoids it.",
                fact="driver",
                unless=("no_graphics",),
            ),
            Signature(
                "The simulator crashed in the graphics driver ({driver}), and {ended}.",
                "Update the graphics driver.",
                fact="driver",
            ),
            Signature(
                "The simulator crashed in ML-Agents' gRPC library ({grpc}), and {ended}.",
                "Update the ML-Agents package, and build again.",
                fact="grpc",
            ),
            Signature(
                "The simulator crashed in the system library {system_library}, and {ended}.",
                "The frames below it show which part of the player called it. Update that, or the "
                "system.",
                fact="system_library",
            ),
            Signature(
                "The simulator crashed in Unity's engine, and {ended}.",
                "Look at what any script in the frames asks of the engine, or update Unity. A "
                "Development Build names more frames.",
                fact="engine",
            ),
            Signature("The simulator crashed in native code and {ended}.", fact="frames"),
            Signature(
                "The simulator crashed: it {ended}.",
                "It logged no stack frames. Try a Development Build, or run the player in a "
                "debugger, and update any native plugin.",
                processes=SIMULATOR,
                fact="crashed",
            ),
        ),
    ),
    KnownCause(
        "sim-killed",
        "Something outside simherd ended the simulator.",
        "Find what sent the signal: a person, a job scheduler, or the system's out-of-memory "
        "killer (see `dmesg`).",
        Restart.HELPS,
        (
            Signature(
                "The simulator {ended}: it has used up its limit of CPU time.",
                _RAISE_CPU_TIME,
                statuses=("SIGXCPU",),
                processes=SIMULATOR,
            ),
            Signature("The simulator {ended}, from outside.", statuses=KILLS, processes=SIMULATOR),
        ),
    ),
    KnownCause(
        "sim-exit",
        "The simulator ended for a reason that is not in this table.",
        "Read the end of its log, and run the player by hand to see whether it ends alike.",
        Restart.HELPS,
        (Signature("The simulator {ended}.", symptoms=("exit",), processes=SIMULATOR),),
    ),
    KnownCause(
        "connection-lost",
        "The simulator's connection closed without a goodbye.",
        "The Editor or player likely crashed or was killed, or scripts were reloaded during "
        "Play. Its own log (Editor.log or Player.log) says which.",
        Restart.HELPS,
        (
            Signature(
                "The player closed its connection but ran on, so simherd ended it.",
                "See the end of its log, and look for a call to Academy.Instance.Dispose.",
                symptoms=("disconnect",),
                fact="launched",
            ),
            Signature(
                "The simulator's connection closed without a goodbye.",
                symptoms=("disconnect",),
                processes=SIMULATOR,
            ),
        ),
    ),
    KnownCause(
        "worker-error",
        "Python code in a worker raised an exception.",
        _PYTHON_ERROR_FIX,
        Restart.HELPS,
        _python_error_signatures(("worker",)),
    ),
    KnownCause(
        "worker-died",
        "A worker process ended with no Python exception.",
        "After SIGKILL or SIGTERM, find what sent it (see `dmesg` for the out-of-memory killer). "
        "After a crash, the stack shows which library was running.",
        Restart.HELPS,
        (
            Signature(
                "The worker {ended}: it has used up its limit of CPU time.",
                _RAISE_CPU_TIME,
                statuses=("SIGXCPU",),
                processes=("worker",),
            ),
            Signature("The worker {ended}{doing}.", symptoms=("exit",), processes=("worker",)),
            Signature("The worker's connection broke while it was alive.", processes=("worker",)),
        ),
    ),
    KnownCause(
        "trainer-error",
        "Python code in the trainer, or in a collector on Ray, raised an exception.",
        _PYTHON_ERROR_FIX,
        Restart.USELESS,
        _python_error_signatures(OURS),
    ),
    KnownCause(
        "plugin-error",
        "Your own encoder, reward signal or algorithm raised an exception, or has the wrong shape.",
        "Mend your code at the traceback's last line in it. To stop there in a debugger, train "
        "with --no-guardian.",
        Restart.USELESS,
    ),
    KnownCause(
        "trainer-died",
        "The trainer process ended with no Python exception.",
        "After SIGKILL, find what sent it (see `dmesg` for the out-of-memory killer). After a "
        "crash, the stack shows which library was running; `simherd doctor` checks the install.",
        Restart.HELPS,
        (Signature("The trainer {ended}.", processes=("trainer",)),),
    ),
)
