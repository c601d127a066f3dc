"""Player.log, with the noise that a healthy player writes."""

from contextlib import suppress
from pathlib import Path
from typing import Self, TextIO


class UnityException(Exception):
    """An exception on the C# side. Unity logs it, abandons the step and stays alive."""

    def __init__(self, kind: str, message: str, method: str) -> None:
        super().__init__(
            f"{kind}: {message}\n"
            f"  at Unity.MLAgents.{method} () [0x00000] in <stub>:0 \n"
            "  at Unity.MLAgents.Academy.EnvironmentStep () [0x00000] in <stub>:0 \n"
        )


class PlayerLog:
    """Writes to `path`, replacing it as Unity does, or to the console if that is None or "-"."""

    def __init__(self, path: str | None, console: TextIO) -> None:
        self._console = self._stream = console
        if path is not None and path != "-":
            try:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                self._stream = Path(path).open("w", encoding="utf-8", errors="replace")  # noqa: SIM115
            except OSError as error:
                self.write(f"Unable to open log file, using the console: {error}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._stream is not self._console:
            with suppress(OSError):
                self._stream.close()

    def write(self, *lines: str) -> None:
        """Append lines, flushed so that they survive a crash."""
        with suppress(OSError):  # a full disk or a closed pipe does not stop a player
            print(*lines, sep="\n", file=self._stream, flush=True)

    def write_startup(self, scene: str, *, graphics: bool) -> None:
        """Write what a player logs before it connects. Some lines only look like failures."""
        self.write(
            "[UnityMemory] Configuration Parameters - Can be set up in boot.config",
            '    "memorysetup-bucket-allocator-granularity=16"',
            f"Mono path[0] = '{scene}_Data/Managed'",
            "Preloaded 'libgrpc_csharp_ext.x64.so'",
            "Unable to preload the following plugins:",
            "\tScreenSelector.so",
            "Initialize engine version: 2023.2.0f1 (unity-stub)",
        )
        if graphics:
            self.write("Desktop is 1280 x 720 @ 60 Hz", "Vulkan detection: 0", "Renderer: stub")
        else:
            self.write(
                "Forcing GfxDevice: Null",
                "    Renderer: Null Device",
                "WARNING: Shader Unsupported: 'Standard' - All subshaders removed",
                "ERROR: Shader Sprites/Default shader is not supported on this GPU",
            )
        self.write(
            "ALSA lib confmisc.c:855:(parse_card) cannot find card '0'",
            "Begin MonoManager ReloadAssembly",
            f"Fallback handler could not load library {scene}_Data/Mono/libcoreclr.so",
            f"Fallback handler could not load library {scene}_Data/Mono/libdl.so",
            "UnloadTime: 0.500000 ms",
        )

    def write_shutdown(self) -> None:
        """The allocator statistics of an orderly exit."""
        self.write(
            "Memory Statistics:",
            "[ALLOC_BUCKET]",
            "      Failed Allocations. Bucket layout:",
            "        16B: 64 Subsections = 65536 buckets. Failed count: 12",
        )
