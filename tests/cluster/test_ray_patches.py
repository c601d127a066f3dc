"""A release of Ray may lack any of the private names that simherd uses. No Ray is started."""

import os
import sys

import pytest

ray = pytest.importorskip("ray")
from simherd.cluster import ray_patches  # noqa: E402


@pytest.fixture
def without_private_names(monkeypatch):
    private = [name for name in sys.modules if name.startswith(("ray._private", "ray._raylet"))]
    for name in private:
        monkeypatch.setitem(sys.modules, name, None)


def test_what_is_patched_is_put_back():
    from ray._private import ray_constants, worker

    before = ray_constants.ENABLE_RAY_CLUSTER, worker.print_to_stdstream
    with ray_patches.on_loopback(), ray_patches.notices_logged():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert worker.print_to_stdstream is not before[1]
    assert before == (ray_constants.ENABLE_RAY_CLUSTER, worker.print_to_stdstream)


def test_starting_and_joining_go_on_without_them(without_private_names):
    with ray_patches.on_loopback(), ray_patches.notices_logged():
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    with ray_patches.shielded_from_stop_signals(), ray_patches.without_signal_handlers():
        ray_patches.forget_token()
    assert ray_patches.joined_address() == "auto"


@pytest.mark.parametrize(("mode", "sends"), [("token", True), ("disabled", False)])
def test_the_token_mode_then_follows_its_variable(without_private_names, monkeypatch, mode, sends):
    monkeypatch.setenv("RAY_AUTH_MODE", mode)
    assert ray_patches.sends_token() is sends


def test_nodes_are_then_asked_for_in_the_public_way(without_private_names, monkeypatch):
    node = {
        "NodeID": "ab",
        "Alive": False,
        "DeathReasonMessage": "drained",
        "NodeManagerAddress": "127.0.0.1",
        "NodeManagerPort": 7,
        "Resources": {"CPU": 3},
    }
    monkeypatch.setattr(ray, "nodes", lambda: [node])
    assert ray_patches.node_records(1) == {"ab": (False, "drained", ("127.0.0.1", 7), 3)}
