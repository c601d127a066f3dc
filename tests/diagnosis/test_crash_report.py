"""A crash's report shows the frames that crashed, in each of the forms that players log."""

import pytest

from simherd.diagnosis.diagnose import diagnose
from simherd.diagnosis.evidence import Evidence

CRASHED = 0xC0000005
BAR = "=" * 65


def windows(*frames):
    module = "C:\\W\\m{0}.dll:m{0}.dll (00007FFE8A5F0000), size: 7 (result: 0), SymType: '-'\r\n"
    unnamed = "  ERROR: SymGetSymFromAddr64, GetLastError: 'Attempt to access invalid address.'"
    return (
        "Crash!!!\r\n"
        + "".join(map(module.format, range(200)))
        + "\r\n========== OUTPUTTING STACK TRACE ==================\r\n\r\n"
        + "".join(f"{unnamed}\r\n0x00007FFCFF651ACA {frame}\r\n" for frame in frames)
        + "\r\n========== END OF STACKTRACE ===========\r\n"
    )


def mono(signal, runtime, *frames):
    return (
        f"{BAR}\n\tNative Crash Reporting\n{BAR}\nGot a {signal} while executing native code.\n"
        f"{BAR}\n\n{BAR}\n\tNative stacktrace:\n{BAR}\n"
        + "".join(f"\t0x7f44765{n}1f2 - {runtime} : \n" for n in range(15))
        + "".join(f"\t0x7f441296e71e - {frame}\n" for frame in frames)
        + f"\n{BAR}\n\tManaged Stacktrace:\n{BAR}\n\t  at <unknown> <0xffffffff>\n"
        + "\t  at Crane:FixedUpdate <0x0000f>\n"
    )


LINUX = (
    "free(): invalid pointer\nCaught fatal signal - signo:6 code:-6 errno:0 addr:0x3e8\n"
    "Obtained 9 stack frames.\n"
    + "".join(f"#{n}  0x007fa69e36198{n} in (Unknown)\n" for n in range(8))
    + "#8  0x007fa69e361990 in Winch::Pull(float)\n"
)


def explain(log, returncode=CRASHED, symptom="exit", **facts):
    where = {"process": "simulator", "phase": "step", "facts": facts}
    return diagnose(Evidence(symptom=symptom, returncode=returncode, output=log, **where))


@pytest.mark.parametrize(
    ("log", "named", "shown"),
    [
        (windows("(ntdll) RtlFreeHeap", "(Winch) Pull"), "library Winch,", ["(Winch) Pull"]),
        (windows("(nvwgf2umx) Open", "(d3d11) Draw"), "driver (nvwgf2umx)", ["(d3d11) Draw"]),
        (windows("(USER32) Peek", "(UnityPlayer) Run"), "system library USER32,", ["Run"]),
        (mono("SIGSEGV", "/b/libmono.so", "/lib/libX11.so.6 : X"), "system library", ["libX11"]),
        (mono("SIGSEGV", "/b/libmono.so", "/b/libgrpc_csharp_ext.x64.so : g"), "gRPC", ["grpc"]),
        (mono("SIGSEGV", "/b/libmono.so", "/b/Game : main"), "Unity's engine", ["Game : main"]),
        (windows("(UnityPlayer) UnityMain", "(Overlay) Hook"), "Unity's engine", ["UnityMain"]),
        (windows("(Mono JIT Code) Crane:Lift ()", "(Overlay) Hook"), "native code", ["Crane:Lift"]),
        (
            mono("SIGSEGV", "/b/libmonobdwgc-2.0.so", "/lib/libc.so.6 : ", "/b c/libwinch.so : f"),
            "library libwinch.so,",
            ["libwinch.so : f", "Crane:FixedUpdate"],
        ),
        (
            mono("SIGSEGV", "/b/libmonobdwgc-2.0.so", "/usr/lib/libnvidia-glcore.so.535.1 : "),
            "driver (libnvidia-glcore.so.535.1)",
            ["libnvidia-glcore"],
        ),
        (
            mono(
                "segv",
                "/G.app/Contents/Frameworks/libmonobdwgc-2.0.dylib",
                "/usr/lib/system/libsystem_platform.dylib : _sigtramp",
                "/G.app/Contents/PlugIns/Winch.bundle/Contents/MacOS/Winch : pull",
            ),
            "library Winch,",
            ["Winch : pull"],
        ),
        (
            "Native stacktrace:\n\t/b/libmono.so(+0x98) [0x7f21]\n\t/b/winch.so(f+0x8) [0x7f2]\n",
            "library winch.so,",
            ["winch.so(f+0x8)"],
        ),
        (LINUX, "native code", ["free(): invalid pointer", "Winch::Pull"]),
    ],
    ids=range(13),
)
def test_the_frames_are_shown_and_their_library_is_named(log, named, shown):
    cause = explain(log)
    assert (cause.code, named in cause.summary) == ("sim-crash", True), cause
    assert [text for text in shown if text not in cause.log_tail] == []
    assert len(cause.log_tail.splitlines()) <= 18


def test_a_crash_without_frames_does_not_point_to_them():
    assert "logged no stack frames" in explain("").fix


def test_no_graphics_is_not_advised_to_someone_who_gave_it():
    assert "--no-graphics" in explain(windows("(atidxx64) Draw")).fix
    assert "--no-graphics" not in explain(windows("(atidxx64) Draw"), no_graphics="yes").fix


def test_frames_tell_of_a_crash_that_the_exit_status_hides():
    assert explain(LINUX, 0).code == "sim-crash"
    for symptom in ("silence", "disconnect"):
        cause = explain(LINUX, None, symptom)
        assert (cause.code, "so simherd ended it" in cause.summary) == ("sim-crash", True)


def test_the_stack_of_an_ordinary_log_line_is_no_crash():
    assert explain("Hello\nObtained 1 stack frames.\n#0  0x007fa69e in Log\n", 3).code == "sim-exit"
