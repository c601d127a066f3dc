"""The known causes of failure, as one table. Adding a cause is adding a row.

A row is recognised by any of its signs, or named directly by a `Finding`. Rows are tried from
the top, so a log marker that explains a crash stands above the crash's signal.

A sign's texts may quote `{process}`, `{ended}` (the exit status in words), the named groups of its
marker, and facts. Those come from the evidence, `limits.py`, `tracebacks.py` and `crash_report.py`;
`crashed` and `killed` say how the process ended.
"""

from __future__ import annotations

from simherd.cause import Phase, Process
from simherd.diagnosis.evidence import Symptom
from simherd.diagnosis.signs import KnownCause, Restart, Sign

_SIMULATOR: tuple[Process, ...] = ("simulator",)
_OURS: tuple[Process, ...] = ("trainer", "collector")
_UNCONNECTED: tuple[Phase, ...] = ("launch", "handshake")
_STARTING: tuple[Phase, ...] = ("launch", "handshake", "reset")
_RAISED: tuple[Symptom, ...] = ("exit", "exception")
_NO_CALL: tuple[Symptom, ...] = ("marker", "silence")
_ABRUPT = ("crashed", "killed")
"""A Python error, or one from the loader, ends a process with an exit code, not like this."""
_ILLEGAL_INSTRUCTIONS = ("SIGILL", "STATUS_ILLEGAL_INSTRUCTION")
CRASHES = (
    *("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGTRAP", "SIGSYS", *_ILLEGAL_INSTRUCTIONS),
    *("STATUS_ACCESS_VIOLATION", "STATUS_STACK_OVERFLOW", "STATUS_HEAP_CORRUPTION"),
    *("STATUS_STACK_BUFFER_OVERRUN", "STATUS_INTEGER_DIVIDE_BY_ZERO", "STATUS_BREAKPOINT"),
    *("STATUS_IN_PAGE_ERROR", "STATUS_FLOAT_DIVIDE_BY_ZERO"),
)
KILLS = (
    *("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"),
    "STATUS_CONTROL_C_EXIT",
)
_CSHARP_EXCEPTION = r"(?m)^(?P<exception>[A-Z][\w.]{0,80}Exception): "
_ENGINE_RUNS = r"Forcing GfxDevice: Null|Begin MonoManager ReloadAssembly|UnloadTime: "
_GAVE_UP = r"Couldn't connect to trainer on port (?P<tried>\d+)"
_NO_COMMUNICATOR = r"Unexpected exception when trying to initialize communication"
_NO_THREAD = (
    r"can't start new thread|pthread_create(\(\))?( failed|: Resource temporarily)"
    r"|Thread creation failed|Couldn't create thread|Error creating (native )?thread"
    r"|Could not create grpc\w* (worker-)?thread|OMP: Error #34|[Cc]annot fork|can't fork"
    r"|(fork|retry|what\(\)|system_error|RuntimeError): +Resource temporarily unavailable"
    # From a socket or a lock, EAGAIN only means "not now".
    r"|(?:\A|(?:in _execute_child|fork(_exec)?\(|posix_spawn).{0,200}\n(?:    .{0,200}\n){0,20})"
    r"BlockingIOError: \[Errno (11|35)\]"
)
_NO_MEMORY = (
    r"(?m)^[\w.]*MemoryError\b|\[WinError 1455\]|\[Errno 12\] Cannot allocate memory"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
)
_NO_NATIVE_MEMORY = r"System out of memory|std::bad_alloc|OpenBLAS error: Memory allocation"
_DISK_FULL = r"\[Errno 28\] No space left on device|\[WinError 112\]"
_RAISE_ADDRESS_SPACE = (
    "Raise or remove that limit. It counts address space, of which Unity, torch and every thread "
    "reserve far more than they use."
)
_CHECK_AGENTS = (
    "Set Behavior Type to Default in the agent's Behavior Parameters, and add a Decision "
    "Requester or call RequestDecision."
)
_PYTHON_ERROR_FIX = "The report says whose code raised it. Only if that is simherd's is it a bug."


def _python_error_signs(processes: tuple[Process, ...]) -> tuple[Sign, ...]:
    fixes = {
        "bug": "The traceback ends inside simherd, so this is a bug: please report it.",
        "users_code": "Look at {users_code}, which is not part of simherd.",
        "system_error": "The system or a device refused, as the error says. Check the file or "
        "resource that it names; `simherd doctor` checks the machine.",
        "library": "The error comes from {library}. `simherd doctor` checks the install. If that "
        "is sound and no plug-in of yours is involved, please report the traceback.",
        None: "See the error and its traceback.",
    }
    says = "The {process} raised {error}"
    return tuple(
        Sign(says, fix, symptoms=("exception",), processes=processes, fact=fact)
        for fact, fix in fixes.items()
    )


CATALOGUE: tuple[KnownCause, ...] = (
    # ---- Before and during the launch ----
    KnownCause(
        "exe-not-found",
        "No player is at the path given.",
        "Give the path of the player's executable.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The script {wrapper} {ended}: it cannot find {program}.",
                "Correct that path in the script. A relative path starts from the folder where "
                "simherd was started, not from the script's.",
                marker=r"(?m): (?P<program>[^:\n]{1,300}): "
                r"(command not found|not found|No such file or directory)$",
                statuses=(127,),
                phases=("launch",),
                fact="wrapper",
                when=lambda seen: seen["program"] != "cannot open shared object file",
            ),
        ),
    ),
    KnownCause(
        "no-exec-bit",
        "The player may not be executed: its execute bit is lost, or its disk is mounted noexec.",
        "Run `chmod +x` on the player, or move it to a disk that allows programs.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The script {wrapper} {ended}: it may not execute {program}.",
                marker=r"(?m): (?P<program>[^:\n]{1,300}): Permission denied$",
                statuses=(126,),
                phases=("launch",),
                fact="wrapper",
            ),
        ),
    ),
    KnownCause(
        "build-damaged",
        "A file of the build is empty, cut short, or only a Git LFS pointer.",
        "Copy or download the whole build again. In a Git repository, run `git lfs pull`.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} cannot load {library}: {problem}.",
                marker=r"error while loading shared libraries: (?P<library>[^:\n]{1,300}): "
                r"(?P<problem>file too short|invalid ELF header)",
                symptoms=("exit",),
                phases=_UNCONNECTED,
                unless=_ABRUPT,
            ),
            Sign(
                "The player {ended}, after finding its data file {file} corrupt.",
                marker=r"The file '(?P<file>.{1,300}?)' is corrupted! Remove it and launch unity",
                symptoms=("exit",),
                phases=_STARTING,
                unless=("killed",),
            ),
        ),
    ),
    KnownCause(
        "wrong-arch",
        "The build is for another system or CPU.",
        "Build the player for this machine's system and CPU.",
        Restart.IF_IT_RAN_BEFORE,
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
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} needs glibc {needed}; this machine has {glibc}.",
                marker=r"version `GLIBC_(?P<needed>[\d.]+)' not found",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=_UNCONNECTED,
                unless=_ABRUPT,
            ),
            Sign(
                "The player's gRPC library needs glibc {needed}; this machine has {glibc}.",
                marker=r"version `GLIBC_(?P<needed>[\d.]+)' not found.{0,400}grpc_csharp_ext",
                phases=_UNCONNECTED,
            ),
        ),
    ),
    KnownCause(
        "missing-lib",
        "UnityPlayer.so, UnityPlayer.dll, a system library or a script's interpreter is missing.",
        "Copy the whole build folder, not the executable alone. For a system library, install "
        "the package that provides it.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} cannot load the library {library}.",
                marker=r"error while loading shared libraries: (?P<library>[^\s:]+)",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=_UNCONNECTED,
                unless=_ABRUPT,
            ),
            Sign(
                "The {process} cannot load the library {library}.",
                marker=r"Library not loaded: (?P<library>\S+)",
                outlived_by=_ENGINE_RUNS,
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
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player cannot find its data folder, {data_folder}.",
                marker=r"(?m)Player data not found|^Data folder not found\W*$",
                outlived_by=_ENGINE_RUNS,
                phases=("launch",),
                live="fail",
            ),
        ),
    ),
    KnownCause(
        "no-renderer",
        "There is a display, but no usable OpenGL core profile or Vulkan.",
        "Use --no-graphics. If agents have cameras, install Mesa or a driver that matches the GPU.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player found no usable OpenGL or Vulkan renderer.",
                marker=r"No supported renderers found",
                phases=_UNCONNECTED,
                unless=("no_graphics",),
                live="fail",
            ),
            Sign(
                "The player found no usable OpenGL or Vulkan renderer, and looked for one although "
                "simherd passed -nographics.",
                'If a script starts the player, make it pass its arguments on ("$@"). Otherwise '
                "install Mesa, and run under Xvfb: xvfb-run simherd learn ...",
                marker=r"No supported renderers found",
                phases=_UNCONNECTED,
                fact="no_graphics",
                live="fail",
            ),
            Sign(
                "The player {ended}, likely because it found no usable OpenGL renderer.",
                marker=r"Unable to find a supported OpenGL core profile",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=_UNCONNECTED,
                fact="graphics",
                unless=("killed",),
            ),
        ),
    ),
    KnownCause(
        "no-display",
        "A graphical player was started where there is no display.",
        "Use --no-graphics. If agents have cameras, run under Xvfb: xvfb-run simherd learn ...",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player found no display to open its window on, and {ended}.",
                marker=r"Desktop is 0 x 0 @|Error getting num native displays"
                r"|Selected window backend: \(null\)",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=_UNCONNECTED,
                fact="graphics",
                unless=("killed",),
            ),
        ),
    ),
    KnownCause(
        "egl-missing",
        "A container has CUDA but no usable EGL.",
        "Add `graphics` to NVIDIA_DRIVER_CAPABILITIES and install the EGL libraries (libegl1).",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} found no EGL device to render with, and {ended}.",
                marker=r"unable to find EGL device|Unable to create windowless context",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=_STARTING,
                unless=("killed",),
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
        "Install com.unity.ml-agents 2.0 to 4.1 in Unity's Package Manager and build again.",
        Restart.USELESS,
    ),
    # ---- The machine ----
    KnownCause(
        "omp-15",
        "Two OpenMP runtimes were loaded into one process, and the second aborted it.",
        "Keep one runtime: make a clean virtual environment and install torch and NumPy both "
        "from pip or both from conda. `simherd doctor` lists the copies. KMP_DUPLICATE_LIB_OK "
        "only hides the conflict and can give wrong results.",
        Restart.AFTER_GOOD_STEPS,
        (
            Sign(
                "Two OpenMP runtimes were loaded into the {process} (OMP: Error #15); it {ended}.",
                marker=r"OMP: Error #15",
                symptoms=("exit",),
                unless=("killed",),
            ),
        ),
    ),
    KnownCause(
        "sigill",
        "A library uses instructions that this CPU lacks, typically x86 code under Rosetta. In a "
        "worker that has run before, the same signal is a crash like any other.",
        "Install builds made for this CPU. On Apple silicon use an arm64 Python and player; "
        "`simherd doctor` compares the interpreter with the CPU.",
        Restart.USELESS,
        (
            Sign(
                "The {process} {ended}: it likely ran an instruction that this CPU does not have.",
                statuses=_ILLEGAL_INSTRUCTIONS,
                symptoms=("exit",),
                ran_before=False,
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
                "The {process} ran out of memory on the GPU.",
                "Lower batch_size, end other programs on that GPU, or give --torch-device cpu.",
                marker=r"(CUDA( error:)?|MPS backend) out of memory",
                symptoms=("exception",),
            ),
            Sign(
                "The {process} ran out of memory: {address_space}.",
                _RAISE_ADDRESS_SPACE,
                marker=f"{_NO_MEMORY}|{_NO_NATIVE_MEMORY}|failed to map segment from shared object",
                symptoms=_RAISED,
                fact="address_space",
                unless=("killed",),
            ),
            Sign(
                "The {process} cannot start a thread, likely because {address_space}.",
                _RAISE_ADDRESS_SPACE,
                marker=_NO_THREAD,
                fact="address_space",
                unless=("few_tasks",),
            ),
            Sign(
                "The {process} ran out of memory. {memory}",
                marker=_NO_NATIVE_MEMORY,
                symptoms=(*_RAISED, "silence"),
            ),
            Sign(
                "The {process} ran out of memory. {memory}",
                marker=_NO_MEMORY,
                symptoms=_RAISED,
                unless=_ABRUPT,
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
        Restart.IF_IT_RAN_BEFORE,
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
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} has used up its limit of open files.",
                marker=r"\[Errno 24\] Too many open files",
                symptoms=_RAISED,
                unless=_ABRUPT,
            ),
        ),
    ),
    KnownCause(
        "process-limit",
        "The limit on processes and threads is too low for this many environments.",
        "Raise the limit (`ulimit -u`, or --pids-limit in Docker), or use fewer environments.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} cannot start another process or thread. {task_limit}",
                marker=_NO_THREAD,
                # OpenBLAS ends its process with SIGINT, which is no kill from outside.
                when=lambda seen: "killed" not in seen or "SIGINT" in seen["ended"],
            ),
        ),
    ),
    KnownCause(
        "disk-full",
        "A disk is full, or the user's quota on it is used up.",
        "Free some space, or move the run to another disk and give --results-dir.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} could not write: the disk quota is used up.",
                "Free some space, or ask for a larger quota. `quota -s` shows what is in use.",
                marker=r"\[Errno \d+\] Dis[ck] quota exceeded",
                symptoms=_RAISED,
                unless=_ABRUPT,
            ),
            Sign(
                "The {process} could not write: the disk is full.",
                marker=_DISK_FULL,
                symptoms=_RAISED,
                processes=_OURS,
                unless=_ABRUPT,
            ),
            Sign(
                "The {process} could not write: a disk is full.",
                "Free some space on the disk that the error names. It need not be the one that "
                "holds the results.",
                marker=f"{_DISK_FULL}|IOException: Disk full",
                symptoms=_RAISED,
                unless=_ABRUPT,
            ),
        ),
    ),
    KnownCause(
        "file-size-limit",
        "A file grew past the largest size that the process or the disk allows.",
        "Raise the limit (`ulimit -f unlimited`), or use a disk that is not formatted as FAT32.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} {ended}: a file, such as its log, outgrew `ulimit -f`{file_size}.",
                statuses=("SIGXFSZ",),
            ),
            Sign(
                "The {process} could not write a file beyond the largest size allowed{file_size}.",
                marker=r"\[Errno 27\] File too large",
                symptoms=_RAISED,
                unless=_ABRUPT,
            ),
        ),
    ),
    KnownCause(
        "log-flood",
        "A player's log threatens to fill the disk, and cannot be shortened while the player runs.",
        "Remove the call that logs the line shown, or set Debug.unityLogger.logEnabled to false.",
        Restart.HELPS,
    ),
    KnownCause(
        "dep-pins",
        "A package that the trainer needs is missing, or does not fit the others.",
        "Install simherd into a new virtual environment, apart from mlagents, which pins old "
        "releases. `simherd doctor` lists the versions.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The {process} cannot load a library: {problem}",
                marker=r"(?m)^(ModuleNotFoundError|ImportError): (?P<problem>.{1,200})",
                symptoms=("exception",),
                processes=_OURS,
                unless=("users_code",),
            ),
            Sign(
                "The {process} loaded generated code that is too old for its protobuf.",
                marker=r"Descriptors cannot (not )?be created directly",
                symptoms=_RAISED,
                unless=_ABRUPT,
            ),
        ),
    ),
    # ---- A player that runs, but cannot call ----
    KnownCause(
        "il2cpp-build",
        "The player was built with the IL2CPP scripting backend, in which ML-Agents cannot train.",
        "In Project Settings > Player > Other Settings, set Scripting Backend to Mono, and build "
        "again into an empty folder. The trained model also runs in an IL2CPP build.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player never connected. It is an IL2CPP build, in which ML-Agents' gRPC "
                "client does not work.",
                symptoms=_NO_CALL,
                phases=("launch",),
                fact="il2cpp",
                unless=("still_loading", "stopped", "crashed"),
                ran_before=False,
            ),
            Sign(
                "The player could not start its communicator, as it is an IL2CPP build.",
                # IL2CPP's stack frames name a module of zeros.
                marker=_NO_COMMUNICATOR + r"[\s\S]{0,1000}?(MonoPInvokeCallback|IL2CPP|<0{32}>)",
                phases=("launch",),
            ),
        ),
    ),
    KnownCause(
        "grpc-plugin",
        "The player cannot load its gRPC library, so it runs on and never connects.",
        "On macOS, build for Intel 64-bit. Elsewhere, build for x86-64 and copy the build with its "
        "Plugins folder. If that is so already, update the ML-Agents package.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player cannot load its gRPC library, grpc_csharp_ext, as libdl.so is missing.",
                "Put a link to the system's libdl.so.2, named libdl.so, into the build's Plugins "
                "folder.",
                marker=_NO_COMMUNICATOR + r".{0,200}DllNotFoundException: .{0,40}libdl\b",
                phases=("launch",),
            ),
            Sign(
                "The player cannot find its gRPC library, grpc_csharp_ext.",
                "Copy that library, from the build's Plugins folder or from the ML-Agents package, "
                "to one of the places that the log lists.",
                marker=r"Not found in any of the possible locations.{0,600}grpc_csharp_ext",
                phases=("launch",),
            ),
            Sign(
                "The player cannot load its gRPC library, grpc_csharp_ext, likely because its path "
                "has letters outside ASCII.",
                "Move the build to a folder whose whole path is plain ASCII.",
                marker=r'Error loading native library "(?P<path>.{0,600})grpc_csharp_ext\S*\.dll',
                when=lambda seen: not seen["path"].isascii(),
                phases=("launch",),
            ),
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
                marker=_NO_COMMUNICATOR,
                phases=("launch",),
                live="fail",
            ),
            Sign(
                "The player never connected, likely because its gRPC library did not load.",
                marker=r"Error loading native library",
                symptoms=("silence",),
                phases=("launch",),
                unless=("still_loading",),
            ),
        ),
    ),
    KnownCause(
        "localhost-unresolved",
        "Unity dials the name `localhost`, and on this machine that does not lead to loopback.",
        "Add the line `127.0.0.1 localhost` to the hosts file (/etc/hosts, or on Windows "
        "System32/drivers/etc/hosts), and remove any other address for that name.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player could not connect: it dials `localhost`, which {bad_localhost}.",
                marker=_GAVE_UP,
                when=lambda seen: seen["tried"] == seen["port"],
                phases=("launch",),
                fact="bad_localhost",
            ),
            Sign(
                "The player never connected in {waited} s, likely because it dials `localhost`, "
                "which {bad_localhost}.",
                symptoms=("silence",),
                phases=("launch",),
                fact="bad_localhost",
                unless=("still_loading", "stopped", "crashed", "drops_arguments"),
            ),
        ),
    ),
    # ---- Bad data ----
    KnownCause(
        "nan-data",
        "An observation or a reward is NaN or infinite, or has exploded to a huge finite value.",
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
        "An observation's size differs between steps, agents or players, or does not fit its "
        "declared space.",
        "Give all agents of a behavior the same sensors, and keep Space Size equal to the number "
        "of values that CollectObservations adds.",
        Restart.AFTER_GOOD_STEPS,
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
        "Cameras need a run without --no-graphics, and a build that is no Dedicated Server. "
        "Without a display, run under Xvfb: xvfb-run simherd learn ...",
        Restart.USELESS,
    ),
    KnownCause(
        "bad-behavior",
        "A behavior is not in the config, its actions are unusable, or a Python environment does "
        "not keep to its API.",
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
        Restart.IF_IT_RAN_BEFORE,
        (
            Sign(
                "The player hung up because a message was larger than gRPC allows.",
                marker=r"[Rr]eceived message larger than max",
                processes=_SIMULATOR,
                unless=_ABRUPT,
            ),
        ),
    ),
    # ---- Python environments ----
    KnownCause(
        "factory-not-callable",
        "What was passed is not a function that builds a gymnasium.Env or a BaseEnv.",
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
                unless=("crashed",),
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
                "Something changes the player's port. Remove any --mlagents-port that a wrapper "
                "script adds, and make the script pass its own arguments on.",
                marker=_GAVE_UP,
                when=lambda seen: seen["tried"] != seen["port"],
                phases=_UNCONNECTED,
                live="fail",
            ),
            Sign(
                "The player dialled the right port, {port}, but did not get through and gave up.",
                "Check that no firewall or virus scanner blocks it. If a script starts the player, "
                "it must set no proxy, and a container needs this machine's network "
                "(--network host).",
                marker=_GAVE_UP,
                when=lambda seen: seen["tried"] == seen["port"],
                phases=_UNCONNECTED,
                live="fail",
            ),
            Sign(
                "The player never connected to port {port} in {waited} s, likely because the "
                "script {wrapper} does not pass its arguments on.",
                'End the line that starts the player with "$@" (in a batch file, %*). The '
                "arguments tell the player its port. Its first scene also needs an active Agent.",
                symptoms=("silence",),
                phases=("launch",),
                fact="drops_arguments",
            ),
            Sign(
                "The player never connected to port {port} in {waited} s; it was {activity}.",
                "Check that the first scene of the build has an active Agent, and that no dialog "
                "is waiting. If it only loads slowly, raise --timeout-wait.",
                symptoms=("silence",),
                phases=("launch",),
                fact="mono",
                unless=("wrapper", "crashed", "stopped"),
            ),
            Sign(
                "The player never connected to port {port} in {waited} s; it was {activity}.",
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=("launch",),
                unless=("crashed", "stopped"),
            ),
            Sign(
                "The player connected, but did not finish the handshake in {waited} s.",
                "See the end of its log. If the machine is just busy, raise --start-timeout.",
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=("handshake",),
                unless=("crashed", "stopped"),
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
                "The simulator connected, but no agent asked for a decision in {waited} s, perhaps "
                "because a script threw {exception}.",
                f"Fix the script at the first frame shown, if it sets up an agent. {_CHECK_AGENTS}",
                marker=_CSHARP_EXCEPTION,
                first_time_only=True,
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=("reset",),
                unless=("crashed", "stopped"),
                ran_before=False,
            ),
            Sign(
                "The simulator sent no step for {waited} s, likely because a script threw "
                "{exception}.",
                marker=_CSHARP_EXCEPTION,
                first_time_only=True,
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=("reset", "step"),
                unless=("crashed", "stopped"),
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
        _CHECK_AGENTS,
        Restart.USELESS,
        (
            Sign(
                "The simulator connected, but no agent asked for a decision in {waited} s.",
                symptoms=("silence",),
                processes=_SIMULATOR,
                phases=("reset",),
                unless=("crashed", "stopped"),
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
                "Find what stopped it: a person, a debugger or a job scheduler.",
                symptoms=("silence",),
                fact="stopped",
            ),
            Sign(
                "The {process} sent nothing for {waited} s{doing}; it was {activity}.",
                symptoms=("silence",),
                unless=("crashed",),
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
            Sign(
                "The simulator quit on purpose, and then crashed while shutting down.",
                symptoms=("quit",),
                fact="crashed",
            ),
            Sign("The simulator quit on purpose; it did not crash.", symptoms=("quit",)),
            Sign(
                "The script {wrapper} {ended} before any player had connected.",
                "The script must last as long as the player: start the player with `exec`, not in "
                "the background. If it does, look for a call to Application.Quit.",
                statuses=(0,),
                phases=("launch",),
                fact="wrapper",
                unless=("crashed",),
                ran_before=False,
            ),
            Sign(
                "The simulator {ended}: it quit on purpose, and did not crash.",
                statuses=(0,),
                processes=_SIMULATOR,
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
            Sign(
                "The simulator crashed in the native library {plugin}, and {ended}.",
                "Update or remove the plugin that {plugin} belongs to, and check what the scripts "
                "pass to it.",
                fact="plugin",
            ),
            Sign(
                "The simulator crashed in the graphics driver ({driver}), and {ended}.",
                "Update the graphics driver. If no agent has a camera, --no-graphics avoids it.",
                fact="driver",
                unless=("no_graphics",),
            ),
            Sign(
                "The simulator crashed in the graphics driver ({driver}), and {ended}.",
                "Update the graphics driver.",
                fact="driver",
            ),
            Sign(
                "The simulator crashed in Unity's engine, and {ended}.",
                "Look at what any script in the frames asks of the engine, or update Unity. A "
                "Development Build names more frames.",
                fact="engine",
            ),
            Sign("The simulator crashed in native code and {ended}.", fact="frames"),
            Sign(
                "The simulator crashed: it {ended}.",
                "It logged no stack frames. Try a Development Build, or run the player in a "
                "debugger, and update any native plugin.",
                processes=_SIMULATOR,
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
            Sign(
                "The simulator {ended}: it has used up its limit of CPU time.",
                "Raise the limit (`ulimit -t unlimited`), or the job's.",
                statuses=("SIGXCPU",),
                processes=_SIMULATOR,
            ),
            Sign("The simulator {ended}, from outside.", statuses=KILLS, processes=_SIMULATOR),
        ),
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
                "The player closed its connection but ran on, so simherd ended it.",
                "See the end of its log, and look for a call to Academy.Instance.Dispose.",
                symptoms=("disconnect",),
                fact="launched",
            ),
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
        _PYTHON_ERROR_FIX,
        Restart.HELPS,
        _python_error_signs(("worker",)),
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
        _PYTHON_ERROR_FIX,
        Restart.USELESS,
        _python_error_signs(_OURS),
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
