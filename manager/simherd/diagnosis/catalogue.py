"""The known causes of failure, as one table. Adding a cause is adding a row.

A row is recognised by any of its signs, or named directly by a `Finding`. Rows are tried from
the top, so a log marker that explains a crash stands above the crash's signal.

Texts may quote `{process}`, `{ended}` (the exit status in words), the evidence's facts and the
named groups of a marker.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from simherd.cause import Phase, Process
from simherd.diagnosis.evidence import Symptom


class Restart(Enum):
    HELPS = "restarted"
    USELESS = "refused"
    IF_IT_RAN_BEFORE = "refused at the first launch, else restarted"


@dataclass(frozen=True)
class Sign:
    """One way to recognise a cause. Every condition that is given must hold."""

    says: str
    marker: str | None = None
    """A regular expression, searched for in the logs and the traceback."""
    statuses: tuple[str | int, ...] = ()
    """Signal names, Windows status names or exit codes."""
    symptoms: tuple[Symptom, ...] = ()
    processes: tuple[Process, ...] = ()
    phases: tuple[Phase, ...] = ()
    fact: str | None = None
    """A fact that the evidence must have."""
    ran_before: bool | None = None
    live: Literal["fail", "warn"] | None = None
    """What to do on seeing the marker while the player still runs."""


@dataclass(frozen=True)
class KnownCause:
    code: str
    meaning: str
    fix: str
    restart: Restart
    signs: tuple[Sign, ...] = ()


_SIMULATOR: tuple[Process, ...] = ("simulator",)
_OURS: tuple[Process, ...] = ("trainer", "collector")
_UNCONNECTED: tuple[Phase, ...] = ("launch", "handshake")
_STARTING: tuple[Phase, ...] = ("launch", "handshake", "reset")
_RUNNING: tuple[Phase, ...] = ("reset", "step")
_CRASHES = (
    *("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGTRAP", "SIGSYS"),
    *("STATUS_ACCESS_VIOLATION", "STATUS_STACK_OVERFLOW", "STATUS_HEAP_CORRUPTION"),
    *("STATUS_STACK_BUFFER_OVERRUN", "STATUS_INTEGER_DIVIDE_BY_ZERO", "STATUS_BREAKPOINT"),
    *("STATUS_IN_PAGE_ERROR", "STATUS_FLOAT_DIVIDE_BY_ZERO"),
)
_KILLS = (
    *("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"),
    "STATUS_CONTROL_C_EXIT",
)
_CSHARP_EXCEPTION = r"(?m)^(?P<exception>[A-Z][\w.]{0,80}Exception): "
_NATIVE_CRASH = (
    r"Caught fatal signal|Got a SIG\w+ while executing native code"
    r"|Receiving unhandled NULL exception|Crash!!!"
)

CATALOGUE: tuple[KnownCause, ...] = (
    # ---- Before and during the launch ----
    KnownCause(
        "exe-not-found",
        "No player is at the path given.",
        "Give the path of the player's executable.",
        Restart.USELESS,
    ),
    KnownCause(
        "no-exec-bit",
        "The player may not be executed: its execute bit is lost, or its disk is mounted noexec.",
        "Run `chmod +x` on the player, or move it to a disk that allows programs.",
        Restart.USELESS,
    ),
    KnownCause(
        "wrong-arch",
        "The build is for another system or CPU.",
        "Build the player for this machine's system and CPU.",
        Restart.USELESS,
        (
            Sign(
                "The {process} {ended}: a library beside it is likely for another CPU.",
                statuses=("STATUS_INVALID_IMAGE_FORMAT",),
            ),
        ),
    ),
    KnownCause(
        "glibc-old",
        "The build or a plugin needs a newer glibc than this machine has.",
        "Use a newer system or container image, or build on an older one.",
        Restart.USELESS,
        (
            Sign(
                "The {process} needs glibc {needed}; this machine has {glibc}.",
                marker=r"version `GLIBC_(?P<needed>[\d.]+)' not found",
                phases=_UNCONNECTED,
            ),
        ),
    ),
    KnownCause(
        "missing-lib",
        "UnityPlayer.so, UnityPlayer.dll or a system library is missing.",
        "Copy the whole build folder, not the executable alone. For a system library, install "
        "the package that provides it.",
        Restart.USELESS,
        (
            Sign(
                "The {process} cannot load the library {library}.",
                marker=r"error while loading shared libraries: (?P<library>[^\s:]+)",
                symptoms=("exit",),
                phases=_UNCONNECTED,
            ),
            Sign(
                "The {process} cannot load the library {library}.",
                marker=r"Library not loaded: (?P<library>\S+)",
                symptoms=("exit",),
                phases=_UNCONNECTED,
            ),
            Sign(
                "The {process} {ended}: a DLL that it needs is missing or too old.",
                statuses=("STATUS_DLL_NOT_FOUND", "STATUS_ENTRYPOINT_NOT_FOUND"),
            ),
        ),
    ),
    KnownCause(
        "missing-data",
        "The player's `<name>_Data` folder is missing, or the executable alone was renamed.",
        "Copy the whole build folder, and keep the names of the executable and its _Data folder "
        "in step.",
        Restart.USELESS,
        (
            Sign(
                "The player cannot find its data folder, {data_folder}.",
                marker=r"Player data not found|Data folder not found",
                phases=("launch",),
                live="fail",
            ),
        ),
    ),
    KnownCause(
        "no-renderer",
        "There is a display, but no usable OpenGL core profile or Vulkan.",
        "Use --no-graphics. If agents have cameras, install Mesa or a driver that matches the GPU.",
        Restart.USELESS,
        (
            Sign(
                "The player found no usable OpenGL or Vulkan renderer.",
                marker=r"No supported renderers found",
                phases=_UNCONNECTED,
                live="fail",
            ),
            Sign(
                "The player {ended}, likely because it found no usable OpenGL renderer.",
                marker=r"Unable to find a supported OpenGL core profile",
                symptoms=("exit",),
                phases=_UNCONNECTED,
                fact="graphics",
            ),
        ),
    ),
    KnownCause(
        "no-display",
        "A graphical player was started where there is no display.",
        "Use --no-graphics. If agents have cameras, run under Xvfb: xvfb-run simherd learn ...",
        Restart.USELESS,
        (
            Sign(
                "The player found no display to open its window on, and {ended}.",
                marker=r"Desktop is 0 x 0 @|Error getting num native displays",
                symptoms=("exit",),
                phases=_UNCONNECTED,
                fact="graphics",
            ),
        ),
    ),
    KnownCause(
        "egl-missing",
        "A container has CUDA but no usable EGL.",
        "Add `graphics` to NVIDIA_DRIVER_CAPABILITIES and install the EGL libraries (libegl1).",
        Restart.USELESS,
        (
            Sign(
                "The {process} found no EGL device to render with, and {ended}.",
                marker=r"unable to find EGL device|Unable to create windowless context",
                symptoms=("exit",),
                phases=_STARTING,
            ),
        ),
    ),
    KnownCause(
        "grpc-plugin",
        "The player cannot load its gRPC library, so it runs on and never connects.",
        "Build for x86-64 (Intel 64-bit on macOS), or update the ML-Agents package.",
        Restart.USELESS,
        (
            Sign(
                "The player cannot load its gRPC library, grpc_csharp_ext.",
                marker=r"DllNotFoundException: [^\n]{0,200}grpc_csharp_ext"
                r"|Error loading native library[^\n]{0,600}grpc_csharp_ext",
                phases=("launch",),
                live="fail",
            ),
            Sign(
                "The player could not start its communicator, likely because its gRPC library, "
                "grpc_csharp_ext, did not load.",
                marker=r"Unexpected exception when trying to initialize communication"
                r"|Error loading native library",
                phases=("launch",),
                live="fail",
            ),
        ),
    ),
    KnownCause(
        "port-in-use",
        "Another process holds a port that cannot move, such as the Editor's.",
        "End the process that holds the port, or choose another port on both sides.",
        Restart.IF_IT_RAN_BEFORE,
    ),
    KnownCause(
        "api-version",
        "The Unity package speaks a protocol that simherd does not, or the players disagree.",
        "Install com.unity.ml-agents 2.0 to 4.0 in Unity's Package Manager and build again.",
        Restart.USELESS,
    ),
    # ---- The machine ----
    KnownCause(
        "omp-15",
        "Two OpenMP runtimes were loaded into one process, and the second aborted it.",
        "Keep one runtime: make a clean virtual environment and install torch and NumPy both "
        "from pip or both from conda. `simherd doctor` lists the copies. KMP_DUPLICATE_LIB_OK "
        "only hides the conflict and can give wrong results.",
        Restart.USELESS,
        (
            Sign(
                "Two OpenMP runtimes were loaded into the {process} (OMP: Error #15); it {ended}.",
                marker=r"OMP: Error #15",
                symptoms=("exit",),
            ),
        ),
    ),
    KnownCause(
        "sigill",
        "A library uses instructions that this CPU lacks, typically x86 code under Rosetta.",
        "Install builds made for this CPU. On Apple silicon use an arm64 Python and player; "
        "`simherd doctor` compares the interpreter with the CPU.",
        Restart.USELESS,
        (
            Sign(
                "The {process} {ended}: it ran an instruction that this CPU does not have.",
                statuses=("SIGILL", "STATUS_ILLEGAL_INSTRUCTION"),
                symptoms=("exit",),
            ),
        ),
    ),
    KnownCause(
        "out-of-memory",
        "Memory ran out: the kernel killed a process, or an allocation failed.",
        "Use fewer environments or a smaller buffer, give the job more memory, or look for a "
        "leak if use keeps growing.",
        Restart.HELPS,
        (
            Sign(
                "The {process} {ended}, and the kernel counted an out-of-memory kill. {memory}",
                statuses=("SIGKILL",),
                fact="oom_kill",
            ),
            Sign(
                "The {process} ran out of memory. {memory}",
                marker=r"(?m)System out of memory|^[\w.]*MemoryError\b|\[WinError 1455\]"
                r"|DefaultCPUAllocator: (can't allocate|not enough) memory",
                symptoms=("exit", "exception"),
            ),
            Sign(
                "The {process} {ended}: it ran out of memory. {memory}",
                statuses=("STATUS_NO_MEMORY", "STATUS_COMMITMENT_LIMIT"),
            ),
        ),
    ),
    KnownCause(
        "shm-small",
        "/dev/shm filled up, and a write to shared memory faulted. simherd puts nothing there.",
        "Give the container more shared memory: docker run --shm-size=2g.",
        Restart.USELESS,
        (
            Sign(
                "The {process} {ended}, likely because /dev/shm is full ({shm_full}).",
                statuses=("SIGBUS",),
                fact="shm_full",
            ),
        ),
    ),
    KnownCause(
        "fd-limit",
        "The limit on open files is too low for this many environments.",
        "Raise the limit (`ulimit -n 4096`), or use fewer environments.",
        Restart.USELESS,
        (
            Sign(
                "The {process} has used up its limit of open files.",
                marker=r"\[Errno 24\] Too many open files",
                symptoms=("exit", "exception"),
            ),
        ),
    ),
    KnownCause(
        "process-limit",
        "The limit on processes and threads is too low for this many environments.",
        "Raise the limit (`ulimit -u`, or --pids-limit in Docker), or use fewer environments.",
        Restart.IF_IT_RAN_BEFORE,
    ),
    KnownCause(
        "disk-full",
        "The disk that holds the results is full.",
        "Free some space, or move the run to another disk and give --results-dir.",
        Restart.USELESS,
        (
            Sign(
                "The {process} could not write: the disk is full.",
                marker=r"\[Errno 28\] No space left on device",
                symptoms=("exit", "exception"),
            ),
        ),
    ),
    KnownCause(
        "dep-pins",
        "A package that the trainer needs is missing, or does not fit the others.",
        "Install simherd into a new virtual environment, apart from mlagents, which pins old "
        "releases. `simherd doctor` lists the versions.",
        Restart.USELESS,
        (
            Sign(
                "The {process} cannot load a library: {problem}",
                marker=r"(?m)^(ModuleNotFoundError|ImportError): (?P<problem>.{1,200})",
                symptoms=("exception",),
                processes=_OURS,
            ),
            Sign(
                "The {process} loaded generated code that is too old for its protobuf.",
                marker=r"Descriptors cannot (not )?be created directly",
                symptoms=("exception", "exit"),
            ),
        ),
    ),
    # ---- Bad data ----
    KnownCause(
        "nan-data",
        "An observation or a reward is NaN or infinite.",
        "Look for a division by zero, a normalised zero vector or exploding physics behind that "
        "value.",
        Restart.HELPS,
    ),
    KnownCause(
        "nan-action",
        "The policy itself diverged.",
        "Lower learning_rate, set `normalize: true` or scale very large rewards and "
        "observations down, then resume from the last checkpoint.",
        Restart.USELESS,
    ),
    KnownCause(
        "obs-size",
        "An observation's size differs between steps, agents or players.",
        "Give all agents of a behavior the same sensors, and keep Space Size equal to the number "
        "of values that CollectObservations adds.",
        Restart.USELESS,
        (
            Sign(
                "An agent adds {made} observations where Space Size is {declared}; Unity pads "
                "the rest with zeros.",
                marker=r"Fewer observations \((?P<made>\d+)\) made than vector observation size "
                r"\((?P<declared>\d+)\)",
                symptoms=("marker",),
                live="warn",
            ),
            Sign(
                "An agent adds {made} observations where Space Size is {declared}; Unity drops "
                "the rest.",
                marker=r"More observations \((?P<made>\d+)\) made than vector observation size "
                r"\((?P<declared>\d+)\)",
                symptoms=("marker",),
                live="warn",
            ),
        ),
    ),
    KnownCause(
        "blank-camera",
        "Cameras render nothing, because the player runs without graphics.",
        "Drop --no-graphics and do not use a Dedicated Server build. Without a display, run "
        "under Xvfb: xvfb-run simherd learn ...",
        Restart.USELESS,
    ),
    KnownCause(
        "bad-behavior",
        "A behavior is not in the config, or its actions are unusable.",
        "Correct the agent's Behavior Parameters in Unity.",
        Restart.USELESS,
    ),
    KnownCause(
        "bad-message",
        "The simulator sent bytes that are not valid protobuf, PNG or side-channel data.",
        "Check custom sensors and side channels, and that only ML-Agents players use this port.",
        Restart.HELPS,
    ),
    KnownCause(
        "grpc-4mb",
        "One message is larger than gRPC allows: 1 GiB to simherd, 4 MiB to Unity.",
        "Put fewer agents in a scene and use more environments, or send less on side channels.",
        Restart.USELESS,
        (
            Sign(
                "The player hung up because a message was larger than gRPC allows.",
                marker=r"[Rr]eceived message larger than max",
                processes=_SIMULATOR,
            ),
        ),
    ),
    # ---- Python environments ----
    KnownCause(
        "factory-not-callable",
        "What was passed is not a function that builds an environment.",
        'Pass a function for each: [lambda: gymnasium.make("CartPole-v1")] * 4, not '
        '[gymnasium.make("CartPole-v1")] * 4. Each worker then builds its own.',
        Restart.USELESS,
    ),
    KnownCause(
        "factory-unpicklable",
        "The function has captured something that cannot leave its process, such as a lock.",
        "Create that object inside the function, so that each worker makes its own.",
        Restart.USELESS,
    ),
    KnownCause(
        "old-gym-api",
        "The environment follows the API of OpenAI Gym, not Gymnasium's.",
        "Port it to Gymnasium, or wrap it: shimmy.GymV21CompatibilityV0(env=env), or "
        "GymV26CompatibilityV0 for Gym 0.26 (pip install shimmy).",
        Restart.USELESS,
    ),
    KnownCause(
        "env-raises",
        "An environment's constructor, `reset` or `step` raised an exception.",
        "See the traceback. To stop there in a debugger, use in_process=True or --in-process.",
        Restart.IF_IT_RAN_BEFORE,
        (Sign("The environment raised {env_error}", fact="env_error"),),
    ),
    # ---- Saving and resuming ----
    KnownCause(
        "ckpt-corrupt",
        "A checkpoint is damaged. The one before it is used; this is reported if none is left.",
        "Restore the run from a backup, or start anew with --force.",
        Restart.USELESS,
    ),
    KnownCause(
        "resume-mismatch",
        "The saved weights no longer fit the build or the network settings.",
        "Undo that change, or start a new run id with --initialize-from to keep what still fits.",
        Restart.USELESS,
    ),
    KnownCause(
        "onnx-export",
        "The .onnx cannot be written. This is tried at the start, and never costs weights.",
        "Reinstall the exporter: pip install --force-reinstall onnx",
        Restart.USELESS,
    ),
    KnownCause(
        "results-lost",
        "The run's folder was moved, deleted or made read-only while the run was writing to it.",
        "Leave a run's folder in place until the run has ended, and check the disk or share that "
        "holds it.",
        Restart.USELESS,
    ),
    KnownCause(
        "run-in-use",
        "Another live run has the same run id.",
        "Stop that run first, or choose another --run-id.",
        Restart.USELESS,
    ),
    # ---- Silence ----
    KnownCause(
        "slow-start",
        "The player was still loading when the time for starting ran out.",
        "Raise --start-timeout (`start_timeout` in Python), or start fewer environments.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player was likely still loading after {waited} s: its log kept growing.",
                symptoms=("silence",),
                fact="still_loading",
            ),
        ),
    ),
    KnownCause(
        "never-connects",
        "The player runs but never dials in.",
        "Check that the first scene of the build has an active Agent, that no dialog is waiting, "
        "that a wrapper script passes its arguments on, and that the scripting backend is Mono. "
        "If it only loads slowly, raise --timeout-wait.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player never connected: it tried port {tried} and gave up, while simherd "
                "listens on port {port}.",
                marker=r"Couldn't connect to trainer on port (?P<tried>\d+)",
                phases=_UNCONNECTED,
                live="fail",
            ),
            Sign(
                "The player never connected to port {port} in {waited} s; it was {activity}.",
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=("launch",),
            ),
            Sign(
                "The player connected, but did not finish the handshake in {waited} s.",
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=("handshake",),
            ),
        ),
    ),
    KnownCause(
        "csharp-exception",
        "A script threw an exception. Unity logs it and stays alive.",
        "Fix the script at the first frame shown.",
        Restart.HELPS,
        (
            Sign(
                "The simulator sent no step for {waited} s, likely because a script threw "
                "{exception}.",
                marker=_CSHARP_EXCEPTION,
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=_RUNNING,
            ),
            Sign(
                "A script threw {exception}. Unity goes on, but that agent may not be working.",
                marker=_CSHARP_EXCEPTION,
                symptoms=("marker",),
                live="warn",
            ),
        ),
    ),
    KnownCause(
        "behavior-type",
        "The player connected, but no agent asks for a decision.",
        "Set Behavior Type to Default in the agent's Behavior Parameters, and add a Decision "
        "Requester or call RequestDecision.",
        Restart.USELESS,
        (
            Sign(
                "The simulator connected, but no agent asked for a decision in {waited} s.",
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=("reset",),
                ran_before=False,
            ),
        ),
    ),
    KnownCause(
        "step-hang",
        "A simulator or worker is alive but silent: an endless loop, a deadlock or a pause.",
        "A Python stack, if shown, is where it is stuck. If it was spinning, look for an endless "
        "loop; if idle, for a deadlock, agents that "
        "stopped requesting decisions, or Run In Background being off. If steps are just slow, "
        "raise --timeout-wait.",
        Restart.HELPS,
        (
            Sign(
                "The {process} sent nothing for {waited} s{doing}; it was {activity}.",
                symptoms=("silence",),
            ),
        ),
    ),
    # ---- On Ray ----
    KnownCause(
        "ray-unreachable",
        "Ray cannot be started or joined, has stopped on this machine, or has lost its head.",
        "Check `ray status`. This machine must be a node of the cluster: `ray start --address "
        "HOST:PORT` makes it one, with `--num-cpus 0` if it is to run no simulators.",
        Restart.HELPS,
        (
            Sign(
                "The trainer cannot join Ray, as this machine is no node of the cluster.",
                marker=r"Failed to connect to socket|Could not connect to socket",
                processes=("trainer",),
                phases=("launch",),
                fact="on_ray",
            ),
            Sign(
                "The trainer {ended}, likely because Ray has stopped on this machine: Ray then "
                "ends its programs at once.",
                statuses=(1,),
                processes=("trainer",),
                fact="on_ray",
            ),
        ),
    ),
    KnownCause(
        "no-room",
        "Ray has no node with enough free CPUs for any collector.",
        "See `ray status` for what holds the CPUs. Add a node, or raise --collectors so that each "
        "needs fewer. If nodes take longer to arrive, raise --start-timeout.",
        Restart.HELPS,
    ),
    KnownCause(
        "node-unfit",
        "A node cannot run a collector: simherd is missing there, or is of another version.",
        "Install the same versions of Python, simherd and torch on every node, in the environment "
        "from which `ray start` is run.",
        Restart.USELESS,
    ),
    KnownCause(
        "node-lost",
        "A node has left the cluster: it was shut down, preempted, or cut off from the network.",
        "Check that machine and its network. When it is back, run `ray start --address` on it.",
        Restart.HELPS,
    ),
    KnownCause(
        "collector-died",
        "A collector's process ended, while its node lives.",
        "On that node, see `dmesg` for the out-of-memory killer, and the files with that pid in "
        "Ray's session_latest/logs folder for a crash.",
        Restart.HELPS,
    ),
    KnownCause(
        "collector-silent",
        "A collector stopped answering, while Ray counts its node as alive.",
        "Check that node's load, its swap, and its network to this machine. If it is just slow, "
        "raise --timeout-wait.",
        Restart.HELPS,
    ),
    # ---- Endings with no deeper explanation ----
    KnownCause(
        "sim-quit",
        "The simulator quit on purpose: Stop in the Editor, a closed window or Application.Quit.",
        "If that was not intended, look for a call to Application.Quit or a closed window.",
        Restart.HELPS,
        (
            Sign("The simulator quit on purpose; it did not crash.", symptoms=("quit",)),
            Sign(
                "The simulator {ended}: it quit on purpose, and did not crash.",
                statuses=(0,),
                processes=_SIMULATOR,
            ),
        ),
    ),
    KnownCause(
        "sim-crash",
        "A native crash in the engine, a driver or a plugin.",
        "See the top frames in the log. Update the plugin or driver named there, or Unity.",
        Restart.HELPS,
        (
            Sign(
                "The simulator crashed in native code and {ended}.",
                marker=_NATIVE_CRASH,
                symptoms=("exit",),
                processes=_SIMULATOR,
            ),
            Sign("The simulator crashed: it {ended}.", statuses=_CRASHES, processes=_SIMULATOR),
        ),
    ),
    KnownCause(
        "sim-killed",
        "Something outside simherd ended the simulator.",
        "Find what sent the signal: a person, a job scheduler, or the system's out-of-memory "
        "killer (see `dmesg`).",
        Restart.HELPS,
        (Sign("The simulator {ended}, from outside.", statuses=_KILLS, processes=_SIMULATOR),),
    ),
    KnownCause(
        "sim-exit",
        "The simulator ended for a reason that is not in this table.",
        "Read the end of its log, and run the player by hand to see whether it ends alike.",
        Restart.HELPS,
        (Sign("The simulator {ended}.", symptoms=("exit",), processes=_SIMULATOR),),
    ),
    KnownCause(
        "connection-lost",
        "The simulator's connection closed without a goodbye.",
        "The Editor or player likely crashed or was killed, or scripts were reloaded during "
        "Play. Its own log (Editor.log or Player.log) says which.",
        Restart.HELPS,
        (
            Sign(
                "The simulator's connection closed without a goodbye.",
                symptoms=("disconnect",),
                processes=_SIMULATOR,
            ),
        ),
    ),
    KnownCause(
        "worker-error",
        "Python code in a worker raised an exception.",
        "If the traceback ends inside simherd, this is a bug: please report it.",
        Restart.HELPS,
        (Sign("The worker raised {error}", symptoms=("exception",), processes=("worker",)),),
    ),
    KnownCause(
        "worker-died",
        "A worker process ended with no Python exception.",
        "After SIGKILL or SIGTERM, find what sent it (see `dmesg` for the out-of-memory killer). "
        "After a crash, the stack shows which library was running.",
        Restart.HELPS,
        (
            Sign("The worker {ended}{doing}.", symptoms=("exit",), processes=("worker",)),
            Sign("The worker's connection broke while it was alive.", processes=("worker",)),
        ),
    ),
    KnownCause(
        "trainer-error",
        "Python code in the trainer, or in a collector on Ray, raised an exception.",
        "If the traceback ends inside simherd, this is a bug: please report it.",
        Restart.USELESS,
        (Sign("The {process} raised {error}", symptoms=("exception",), processes=_OURS),),
    ),
    KnownCause(
        "trainer-died",
        "The trainer process ended with no Python exception.",
        "After SIGKILL, find what sent it (see `dmesg` for the out-of-memory killer). After a "
        "crash, the stack shows which library was running; `simherd doctor` checks the install.",
        Restart.HELPS,
        (Sign("The trainer {ended}.", processes=("trainer",)),),
    ),
)

BY_CODE = {known.code: known for known in CATALOGUE}
