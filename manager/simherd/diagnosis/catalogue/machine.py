"""Causes in the machine: its CPU, memory, disks, limits and installed packages."""

from __future__ import annotations

from collections.abc import Mapping

from simherd.diagnosis.signatures import (
    ABRUPT,
    ILLEGAL_INSTRUCTIONS,
    OURS,
    RAISED,
    KnownCause,
    Restart,
    Signature,
)

_NO_THREAD = (
    r"can't start new thread|pthread_create(\(\))?( failed|: Resource temporarily)"
    r"|Thread creation failed|Couldn't create thread|Error creating (native )?thread"
    r"|Could not create grpc\w* (worker-)?thread|OMP: Error #34"
    r"|: ([Cc]annot|can't) fork(?! \w)"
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
_NO_GPU_MEMORY = r"(CUDA( error:)?|MPS backend) out of memory|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED"
_DISK_FULL = r"\[Errno 28\] No space left on device|\[WinError 112\]"
_RAISE_ADDRESS_SPACE = (
    "Raise or remove that limit. It counts address space, of which Unity, torch and every thread "
    "reserve far more than they use."
)


def _fits_a_refused_thread(seen: Mapping[str, str]) -> bool:
    if "killed" in seen:
        return "SIGINT" in seen["ended"]  # OpenBLAS ends its own process with that.
    return "few_tasks" in seen or not seen["ended"].endswith(" code 0")


CAUSES = (
    KnownCause(
        "omp-15",
        "Two OpenMP runtimes were loaded into one process, and the second aborted it.",
        "Keep one runtime: make a clean virtual environment and install torch and NumPy both "
        "from pip or both from conda. `simherd doctor` lists the copies. KMP_DUPLICATE_LIB_OK "
        "only hides the conflict and can give wrong results.",
        Restart.AFTER_GOOD_STEPS,
        (
            Signature(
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
        "Install builds made for this CPU. On Apple silicon use an arm64 Python; "
        "`simherd doctor` compares the interpreter with the CPU.",
        Restart.USELESS,
        (
            Signature(
                "The {process} {ended}: it likely ran an instruction that this CPU does not have.",
                statuses=ILLEGAL_INSTRUCTIONS,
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
            Signature(
                "The {process} {ended}, and the kernel counted an out-of-memory kill. {memory}",
                statuses=("SIGKILL",),
                fact="oom_kill",
            ),
            Signature(
                "An environment ran out of memory on the GPU.",
                "Every worker takes its own share of that GPU. Use fewer workers, or end other "
                "programs on it.",
                marker=_NO_GPU_MEMORY,
                symptoms=("exception",),
                processes=("worker",),
            ),
            Signature(
                "The {process} ran out of memory on the GPU.",
                "Lower batch_size, end other programs on that GPU, or give --torch-device cpu.",
                marker=_NO_GPU_MEMORY,
                symptoms=("exception",),
            ),
            Signature(
                "The {process} ran out of memory: {address_space}.",
                _RAISE_ADDRESS_SPACE,
                marker=f"{_NO_MEMORY}|{_NO_NATIVE_MEMORY}|failed to map segment from shared object",
                symptoms=RAISED,
                fact="address_space",
                unless=("killed",),
            ),
            Signature(
                "The {process} cannot start a thread, likely because {address_space}.",
                _RAISE_ADDRESS_SPACE,
                marker=_NO_THREAD,
                fact="address_space",
                unless=("few_tasks",),
            ),
            Signature(
                "The {process} ran out of memory. {memory}",
                marker=_NO_NATIVE_MEMORY,
                symptoms=(*RAISED, "silence"),
            ),
            Signature(
                "The {process} ran out of memory. {memory}",
                marker=_NO_MEMORY,
                symptoms=RAISED,
                unless=ABRUPT,
            ),
            Signature(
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
            Signature(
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
            Signature(
                "The {process} has used up its limit of open files.",
                marker=r"\[Errno 24\] Too many open files",
                symptoms=RAISED,
                unless=ABRUPT,
            ),
        ),
    ),
    KnownCause(
        "process-limit",
        "The limit on processes and threads is too low for this many environments.",
        "Raise the limit (`ulimit -u`, or --pids-limit in Docker), or use fewer environments.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The {process} cannot start another process or thread. {task_limit}",
                marker=_NO_THREAD,
                symptoms=(*RAISED, "silence", "disconnect", "marker"),
                when=_fits_a_refused_thread,
            ),
        ),
    ),
    KnownCause(
        "disk-full",
        "A disk is full, or the user's quota on it is used up.",
        "Free some space, or move the run to another disk and give --results-dir.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The {process} could not write: the disk quota is used up.",
                "Free some space, or ask for a larger quota. `quota -s` shows what is in use.",
                marker=r"\[Errno \d+\] Dis[ck] quota exceeded",
                symptoms=RAISED,
                unless=ABRUPT,
            ),
            Signature(
                "The {process} could not write: the disk is full.",
                marker=_DISK_FULL,
                symptoms=RAISED,
                processes=OURS,
                unless=ABRUPT,
            ),
            Signature(
                "The {process} could not write: a disk is full.",
                "Free some space on the disk that the error names. It need not be the one that "
                "holds the results.",
                marker=f"{_DISK_FULL}|IOException: Disk full",
                symptoms=RAISED,
                unless=ABRUPT,
            ),
        ),
    ),
    KnownCause(
        "file-size-limit",
        "A file grew past the largest size that the process or the disk allows.",
        "Raise the limit (`ulimit -f unlimited`), or use a disk that is not formatted as FAT32.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The {process} {ended}: a file, such as its log, outgrew `ulimit -f`{file_size}.",
                statuses=("SIGXFSZ",),
            ),
            Signature(
                "The {process} could not write a file beyond the largest size allowed{file_size}.",
                marker=r"\[Errno 27\] File too large",
                symptoms=RAISED,
                unless=ABRUPT,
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
            Signature(
                "The {process} cannot load a library: {problem}",
                marker=r"(?m)^(ModuleNotFoundError|ImportError): (?P<problem>.{1,200})",
                symptoms=("exception",),
                processes=OURS,
                unless=("users_code",),
            ),
            Signature(
                "The {process} loaded generated code that is too old for its protobuf.",
                marker=r"Descriptors cannot (not )?be created directly",
                symptoms=RAISED,
                unless=ABRUPT,
            ),
        ),
    ),
)
