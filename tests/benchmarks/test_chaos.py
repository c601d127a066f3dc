"""A short chaos run, and the checks by which a long one is judged."""

import sys

import pytest

from benchmarks import chaos
from benchmarks.chaos_plan import Fault, bursts
from benchmarks.records import Record

CRASH = Fault("simulator", "SIGSEGV", "mid-step")


def exit_event(generation: int = 0, **changed: str) -> Record:
    cause = {"process": "simulator", "phase": "step", "code": "sim-crash", "signal": "SIGSEGV"}
    return {"worker_id": 3, "generation": generation, "cause": cause | {"summary": ""} | changed}


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run on Linux only")
@pytest.mark.slow
def test_each_of_sixteen_faults_is_named_and_nothing_leaks() -> None:
    size = ["--faults=16", "--simulators=4", "--no-solving"]
    # Long enough that a busy machine does not pass for a hang.
    assert chaos.main([*size, "--seed=1", "--timeout-wait=10"]) == 0


@pytest.mark.parametrize(
    ("exits", "complaints"),
    [
        ([exit_event()], []),
        ([], ["no event"]),
        ([exit_event(), exit_event()], ["without a fault"]),
        ([exit_event(generation=1)], ["without a fault", "no event"]),
        ([exit_event(process="worker")], ["process worker in place of simulator"]),
        ([exit_event(signal="SIGKILL")], ["signal SIGKILL in place of SIGSEGV"]),
    ],
)
def test_events_are_matched_with_faults(exits: list[Record], complaints: list[str]) -> None:
    found = chaos.discrepancies({(3, 0): CRASH}, exits)
    assert all(complaint in line for complaint, line in zip(complaints, found, strict=True))


@pytest.mark.parametrize("grown", [{"descriptors": 101}, {"memory_mb": 1100}, {"processes": 19}])
def test_each_kind_of_growth_misses_its_bar(grown: dict[str, int]) -> None:
    before = chaos.Footprint(descriptors=100, memory_mb=1000, processes=18)
    bars = chaos.footprint_bars(before, before._replace(**grown))
    assert [not bar.met for bar in bars] == [name in grown for name in before._fields]


def test_a_full_plan_has_every_moment_for_both_targets() -> None:
    faults = [fault for burst in bursts(300, seed=1) for fault in burst]
    assert len(faults) == 300
    moments = {"launch", "handshake", "reset", "mid-step", "mid-message"}
    for target in ("simulator", "worker"):
        assert {fault.moment for fault in faults if fault.target == target} > moments
