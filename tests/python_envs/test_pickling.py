import functools
import pickle
import socket
import sys
import threading
from types import CodeType, SimpleNamespace

import cloudpickle
import pytest

from simherd import EnvExitedError, EnvManager
from simherd.python_envs.pickling import Unpicklable, pickle_anything
from tests.herd.driving import python_output


class Node:
    def __init__(self, number):
        self.number, self.neighbours = number, []


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held

    def build(self):
        return self.held


def road(length):
    nodes = [Node(number) for number in range(length)]
    for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
        node.neighbours.append(following)
    return nodes


def test_the_error_gives_the_shortest_path_to_the_culprit():
    network = SimpleNamespace(nodes=road(10))
    network.nodes[3].lock = threading.Lock()

    def make_env():
        return network

    with pytest.raises(EnvExitedError) as raised:
        EnvManager([make_env])
    assert raised.value.cause.code == "factory-unpicklable"
    assert "make_env -> closure 'network' -> .nodes[3].lock is a _thread.lock" in str(raised.value)


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda bad: functools.partial(dict, db={"main": bad}), "f -> argument 'db' -> ['main'] "),
        (lambda bad: Slotted([bad]).build, "f -> self -> .held[0] "),
        (lambda bad: lambda link=bad: link, "f -> default of 'link' "),
        (lambda bad: eval("lambda: [link for _ in ()]", {"link": bad}), "f -> global 'link' "),
    ],
)
def test_every_way_of_capturing_is_followed(wrap, path):
    with socket.socket() as connection, pytest.raises(Unpicklable) as raised:
        pickle_anything(wrap(connection), "f")
    assert str(raised.value).startswith(f"{path}is a socket.socket")


@pytest.mark.slow
def test_depth_alone_is_no_obstacle_and_the_recursion_limit_is_left_alone(monkeypatch):
    monkeypatch.setattr(sys, "setrecursionlimit", None)
    start = road(20_000)[0]
    node = copy = pickle.loads(pickle_anything(lambda: start, "f"))()
    for number in range(20_000):
        assert node.number == number
        (node,) = node.neighbours
    assert node is copy


def test_a_culprit_at_great_depth_gets_a_short_path():
    nodes = road(3000)
    nodes[-1].lock = threading.Lock()
    with pytest.raises(Unpicklable, match=r"^f -> .neighbours\[0\].{,200} more.{,200}\.lock is a"):
        pickle_anything(nodes[0], "f")


def test_without_the_private_pickler_an_error_still_says_why():
    said = python_output("""
import pickle, threading, cloudpickle
del pickle._Pickler
from simherd.python_envs.pickling import Unpicklable, pickle_anything
lock = threading.Lock()
print(pickle.loads(pickle_anything(lambda: 7, "f"))())
try:
    pickle_anything(lambda: lock, "f")
except Unpicklable as error:
    print(error)
""")
    assert said.splitlines() == ["7", "f is a function (cannot pickle '_thread.lock' object)"]


def test_a_cloudpickle_without_code_in_its_dispatch_table_still_works(monkeypatch):
    reduce_code = cloudpickle.Pickler.dispatch_table[CodeType]
    reduce_others = cloudpickle.Pickler.reducer_override

    def reduce(pickler, value):
        return reduce_code(value) if type(value) is CodeType else reduce_others(pickler, value)

    monkeypatch.setattr(cloudpickle.Pickler, "reducer_override", reduce)
    table = dict(cloudpickle.Pickler.dispatch_table)
    del table[CodeType]
    monkeypatch.setattr(cloudpickle.Pickler, "dispatch_table", table)
    assert pickle.loads(pickle_anything(lambda: 7, "f"))() == 7
