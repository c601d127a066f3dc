"""Causes for which a player runs, but cannot call simherd."""

from __future__ import annotations

from simherd.diagnosis.evidence import Symptom
from simherd.diagnosis.signatures import (
    GAVE_UP,
    KnownCause,
    Restart,
    Signature,
)

_NO_CALL: tuple[Symptom, ...] = ("marker", "silence")
_NO_COMMUNICATOR = r"Unexpected exception when trying to initialize communication"

CAUSES = (
    KnownCause(
        "il2cpp-build",
        "The player was built with the IL2CPP scripting backend, in which ML-Agents cannot train.",
        "In Project Settings > Player > Other Settings, set Scripting Backend to Mono, and build "
        "again into an empty folder. The trained model also runs in an IL2CPP build.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The player never connected. It is an IL2CPP build, in which ML-Agents' gRPC "
                "client does not work.",
                symptoms=_NO_CALL,
                phases=("launch",),
                fact="il2cpp",
                unless=("still_loading", "stopped", "crashed"),
                ran_before=False,
            ),
            Signature(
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
            Signature(
                "The player cannot load its gRPC library, grpc_csharp_ext, as libdl.so is missing.",
                "Put a link to the system's libdl.so.2, named libdl.so, into the build's Plugins "
                "folder.",
                marker=_NO_COMMUNICATOR + r".{0,200}DllNotFoundException: .{0,40}libdl\b",
                phases=("launch",),
            ),
            Signature(
                "The player cannot find its gRPC library, grpc_csharp_ext.",
                "Copy that library, from the build's Plugins folder or from the ML-Agents package, "
                "to one of the places that the log lists.",
                marker=r"Not found in any of the possible locations.{0,600}grpc_csharp_ext",
                phases=("launch",),
            ),
            Signature(
                "The player cannot load its gRPC library, grpc_csharp_ext, likely because its path "
                "has letters outside ASCII.",
                "Move the build to a folder whose whole path is plain ASCII.",
                marker=r'Error loading native library "(?P<path>.{0,600})grpc_csharp_ext\S*\.dll',
                when=lambda seen: not seen["path"].isascii(),
                phases=("launch",),
            ),
            Signature(
                "The player cannot load its gRPC library, grpc_csharp_ext.",
                marker=r"DllNotFoundException: [^\n]{0,200}grpc_csharp_ext"
                r"|Error loading native library[^\n]{0,600}grpc_csharp_ext",
                phases=("launch",),
                live="fail",
            ),
            Signature(
                "The player could not start its communicator, likely because its gRPC library, "
                "grpc_csharp_ext, did not load.",
                marker=_NO_COMMUNICATOR,
                phases=("launch",),
                live="fail",
            ),
            Signature(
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
            Signature(
                "The player could not connect: it dials `localhost`, which {bad_localhost}.",
                marker=GAVE_UP,
                when=lambda seen: seen["tried"] == seen["port"],
                phases=("launch",),
                fact="bad_localhost",
            ),
            Signature(
                "The player never connected in {waited} s, likely because it dials `localhost`, "
                "which {bad_localhost}.",
                symptoms=("silence",),
                phases=("launch",),
                fact="bad_localhost",
                unless=("still_loading", "stopped", "crashed", "drops_arguments"),
            ),
        ),
    ),
)
