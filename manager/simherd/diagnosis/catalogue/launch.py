"""Causes that stop a player before or during its launch."""

from __future__ import annotations

from simherd.diagnosis.signatures import (
    ABRUPT,
    STARTING,
    UNCONNECTED,
    KnownCause,
    Restart,
    Signature,
)

_ENGINE_RUNS = r"Forcing GfxDevice: Null|Begin MonoManager ReloadAssembly|UnloadTime: "
_NOT_FOUND = r"(command not found|not found|No such file or directory)$"

CAUSES = (
    KnownCause(
        "exe-not-found",
        "No player is at the path given.",
        "Give the path of the player's executable.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The script {wrapper} {ended}: it cannot find {program}.",
                "Correct that path in the script. A relative path starts from the folder where "
                "simherd was started, not from the script's.",
                marker=r"(?m): (?P<program>[^:\n]{1,300}): "
                rf"{_NOT_FOUND}(?![\s\S]*: {_NOT_FOUND})",  # It went on after the others.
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
            Signature(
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
            Signature(
                "The {process} cannot load {library}: {problem}.",
                marker=r"error while loading shared libraries: (?P<library>[^:\n]{1,300}): "
                r"(?P<problem>file too short|invalid ELF header)",
                symptoms=("exit",),
                phases=UNCONNECTED,
                unless=ABRUPT,
            ),
            Signature(
                "The player {ended}, after finding its data file {file} corrupt.",
                marker=r"The file '(?P<file>.{1,300}?)' is corrupted! Remove it and launch unity",
                symptoms=("exit",),
                phases=STARTING,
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
            Signature(
                "The {process} {ended}: a library beside it is likely for another CPU.",
                statuses=("STATUS_INVALID_IMAGE_FORMAT",),
            ),
            Signature(
                "The script {wrapper} {ended}: {program} is likely for another system or CPU.",
                "Build the player for this machine's system and CPU. If it is, copy it again.",
                marker=r"(?m): (?P<program>[^:\n]{1,300}): "
                r"(cannot execute binary file(: Exec format error)?|Exec format error)$",
                statuses=(126,),
                phases=("launch",),
                fact="wrapper",
            ),
        ),
    ),
    KnownCause(
        "glibc-old",
        "The build or a plugin needs a newer glibc than this machine has.",
        "Use a newer system or container image, or build on an older one.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The {process} needs glibc {needed}; this machine has {glibc}.",
                marker=r"version `GLIBC_(?P<needed>[\d.]+)' not found",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=UNCONNECTED,
                unless=ABRUPT,
            ),
            Signature(
                "The player's gRPC library needs glibc {needed}; this machine has {glibc}.",
                marker=r"version `GLIBC_(?P<needed>[\d.]+)' not found.{0,400}grpc_csharp_ext",
                phases=UNCONNECTED,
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
            Signature(
                "The {process} cannot load the library {library}.",
                marker=r"error while loading shared libraries: (?P<library>[^\s:]+)",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=UNCONNECTED,
                unless=ABRUPT,
            ),
            Signature(
                "The {process} cannot load the library {library}.",
                marker=r"Library not loaded: (?P<library>\S+)",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=UNCONNECTED,
            ),
            Signature(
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
            Signature(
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
            Signature(
                "The player found no usable OpenGL or Vulkan renderer.",
                marker=r"No supported renderers found",
                phases=UNCONNECTED,
                unless=("no_graphics",),
                live="fail",
            ),
            Signature(
                "The player found no usable OpenGL or Vulkan renderer, and looked for one although "
                "simherd passed -nographics.",
                'If a script starts the player, make it pass its arguments on ("$@"). Otherwise '
                "install Mesa, and run under Xvfb: xvfb-run simherd learn ...",
                marker=r"No supported renderers found",
                phases=UNCONNECTED,
                fact="no_graphics",
                live="fail",
            ),
            Signature(
                "The player {ended}, likely because it found no usable OpenGL renderer.",
                marker=r"Unable to find a supported OpenGL core profile",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=UNCONNECTED,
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
            Signature(
                "The player found no display to open its window on, and {ended}.",
                marker=r"Desktop is 0 x 0 @|Error getting num native displays"
                r"|Selected window backend: \(null\)",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=UNCONNECTED,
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
            Signature(
                "The {process} found no EGL device to render with, and {ended}.",
                marker=r"unable to find EGL device|Unable to create windowless context",
                outlived_by=_ENGINE_RUNS,
                symptoms=("exit",),
                phases=STARTING,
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
)
