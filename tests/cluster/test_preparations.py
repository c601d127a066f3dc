"""What is decided before any Ray starts."""

import math
import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import simherd
from simherd.cluster.plan import plan_shares
from simherd.errors import RunError, SettingsError
from simherd.settings import load_settings
from tests.training.runs import settings_of


@pytest.mark.parametrize(
    ("simulators", "nodes", "workers_and_cpus"),
    [
        (16, [2], [(16, 2)]),
        (5, [0, 8, 8], [(3, 3), (2, 2)]),
        (1, [8, 8], [(1, 1)]),
        (64, [64], [(16, 16)] * 4),
        (64, [16], [(32, 8)] * 2),
        (8, [0], [(4, 4)] * 2),
    ],
)
def test_the_default_is_one_collector_a_node_and_more_on_large_ones(
    simulators, nodes, workers_and_cpus
):
    shares = plan_shares(simulators, 1, None, nodes)
    assert [(len(share.worker_ids), share.cpus) for share in shares] == workers_and_cpus


@given(
    st.integers(1, 200),
    st.integers(1, 9),
    st.none() | st.integers(1, 40),
    st.lists(st.integers(1, 64), min_size=1, max_size=5),
)
def test_shares_cover_the_run_and_fit_the_nodes(environments, per_worker, collectors, nodes):
    shares = plan_shares(environments, per_worker, collectors, nodes)
    workers = [worker for share in shares for worker in share.worker_ids]
    assert workers == list(range(math.ceil(environments / per_worker)))
    assert sum(share.environments for share in shares) == environments
    assert all(math.ceil(s.environments / per_worker) == len(s.worker_ids) > 0 for s in shares)
    largest = max(share.cpus for share in shares)
    assert sum(int(cpus / largest + 1e-9) for cpus in nodes) >= len(shares)


def test_the_address_is_optional_wherever_it_is_given():
    assert settings_of(["--ray", "--seed", "1"]).simherd.ray == "local"
    assert settings_of(["--ray", "head:6379"]).simherd.ray == "head:6379"
    for value, address in ((True, "local"), (False, None), ("auto", "auto")):
        assert load_settings({"simherd": {"ray": value}}).settings.simherd.ray == address
        assert load_settings(None, {"simherd.ray": value}).settings.simherd.ray == address


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ray": "config.yaml"}, "Put the config before --ray"),
        ({"ray": "ray://head:10001"}, "Run simherd on a node of the cluster"),
        ({"ray": "10.0.0.1"}, "such as 10.0.0.1:6379"),
        ({"ray": True, "env": None}, "--ray needs --env"),
        ({"ray": True, "env": "gym:CartPole-v1", "in_process": True}, "exclude each other"),
        ({"ray": True}, r"pip install \"\.\[ray\]\""),
    ],
)
def test_what_cannot_work_is_refused(project, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SettingsError, match=message):
        simherd.train(results_dir=project.results, **{"env": "stub:balance"} | flags)
    assert not project.results.exists()


def test_an_address_where_nothing_listens_is_named_at_once(project):
    pytest.importorskip("ray")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(RunError, match=f"No Ray answers at {address}"):
            project.train("--ray", address)
