import math
import os
import signal
import sys

import psutil
import pytest
from google.protobuf.message import DecodeError

from tests.stub.harness import PATIENCE, entries, response, vector, wait_until, welcome

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def faults(*specifications):
    return [word for specification in specifications for word in ("--fault", specification)]


@posix_only
@pytest.mark.parametrize(("name", "logged"), [("SIGSEGV", True), ("SIGKILL", False)])
def test_a_signal_comes_in_place_of_its_step(trainer, launch, name, logged):
    stub = launch(*faults(f"signal:{name}@2"))
    trainer.shake_hands()
    trainer.receive()
    trainer.answer(response())
    assert stub.exit_code() == -signal.Signals[name]
    assert not trainer.has_call()
    assert ("Caught fatal signal - signo:11" in stub.log()) is logged


@pytest.mark.parametrize(
    ("phase", "answers"),
    [
        ("launch", []),
        ("handshake", [welcome()]),
        ("reset", [welcome(), response()]),
        ("close", [welcome(), response(), response(status=400)]),
    ],
)
def test_a_fault_can_strike_in_every_phase(trainer, launch, phase, answers):
    stub = launch(*faults(f"exit:3@{phase}"))
    for answer in answers:
        trainer.answer(answer)
    assert stub.exit_code() == 3
    assert len(trainer.peers) == len(answers)


def test_quit_sends_status_400_and_exits_0(trainer, launch):
    stub = launch(*faults("quit@1"))
    trainer.shake_hands()
    assert trainer.receive_bytes() == bytes.fromhex("0a03089003")
    trainer.answer(response())
    assert stub.exit_code() == 0


def test_an_explosion_grows_through_finite_values(trainer, launch):
    launch(*faults("explode@1", "huge-reward@1"))
    trainer.shake_hands()
    first = entries(trainer.receive())[0]
    assert (vector(first)[0], first.reward) == pytest.approx((1e5, 1e25))
    later = [max(vector(entry)[0] for entry in entries(trainer.step())) for _ in range(8)]
    assert later == pytest.approx([1e10, 1e15, 1e20, 1e25, 1e30, 1e35, math.inf, math.inf])


def test_bad_data_spoils_one_message_but_a_new_size_stays(trainer, launch):
    launch(*faults("nan-obs@1", "inf-obs@2", "nan-reward@3", "obs-size@4", "garbage@6"))
    trainer.shake_hands()
    assert math.isnan(vector(entries(trainer.receive())[0])[0])
    assert vector(entries(trainer.step())[0])[0] == math.inf
    third = entries(trainer.step())[0]
    assert math.isnan(third.reward)
    assert math.isfinite(vector(third).sum())
    for _ in range(2):
        assert {len(vector(entry)) for entry in entries(trainer.step())} == {9}
    with pytest.raises(DecodeError):
        trainer.step()


def test_output_faults_happen_in_order(launch):
    kinds = ["log:a@b: c", "flood:100000", "stderr:last words", "exit:0", "log:too late"]
    stub = launch(*faults(*(f"{kind}@launch" for kind in kinds)))
    stdout, stderr = stub.process.communicate(timeout=PATIENCE)
    assert (len(stdout), stderr) == (100_000, "last words\n")
    assert stub.log().endswith("a@b: c\n")


@posix_only
def test_a_hang_idles_beside_a_child_in_the_same_group(launch):
    stub = launch(*faults("child@launch", "hang@launch"))
    child = psutil.Process(wait_until(lambda: stub.events("child"))[0]["pid"])
    try:
        assert os.getpgid(child.pid) == os.getpgid(stub.process.pid)
        wait_until(lambda: psutil.Process(stub.process.pid).status() == psutil.STATUS_SLEEPING)
    finally:
        child.kill()


def test_only_one_of_several_has_the_faults(trainer, launch, tmp_path):
    arguments = [*faults("exit:3@launch"), "--fault-once", tmp_path / "marker"]
    stubs = [launch(*arguments), launch(*arguments)]
    trainer.receive()
    wait_until(lambda: any(stub.process.poll() for stub in stubs))
    assert {stub.process.poll() for stub in stubs} == {3, None}
