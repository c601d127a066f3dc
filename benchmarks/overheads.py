"""Small costs that come with every step or call, in microseconds.

gRPC server: the CPU time of a process that answers 500-byte calls from a grpcio client in another
process, with simherd's server and with grpcio's. The client pauses between calls, as a game does.

Recording and lock: the time that each adds to a step of HerdVectorEnv with one environment, as a
median over turns. The lock is of the fork start method, and is acquired and released once a step.

in_process: a whole step of a CartPole under EnvManager, which swaps the random generators for each.

Use an idle machine.
"""

import contextlib
import functools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import grpc
import numpy as np

from benchmarks.command import conclude, new_parser, print_table
from benchmarks.vector_envs import Frames, Locking, cartpole
from simherd import EnvManager
from simherd.adapters.gymnasium import HerdVectorEnv
from simherd.herd.event_loop import EventLoop
from simherd.unity.grpc_server import METHOD, GrpcServer
from simherd.unity.ports import any_free_port

_HOST = "127.0.0.1"
_CALLS, _UNTIMED_CALLS, _MESSAGE, _PAUSE_S = 3000, 100, bytes(500), 0.001
_ROUNDS, _STEPS = 15, 500
_US = 1e6


def _call(port: int) -> None:
    with grpc.insecure_channel(f"{_HOST}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        exchange = channel.unary_unary(METHOD)
        for _ in range(_UNTIMED_CALLS + _CALLS):
            exchange(_MESSAGE, timeout=30, wait_for_ready=True)
            time.sleep(_PAUSE_S)


class Echo:
    """Answers a call with its request, and notes the process's CPU time at each."""

    def __init__(self) -> None:
        self._cpu_s: list[float] = []

    def __call__(self, request: bytes, context: object = None) -> bytes:
        self._cpu_s.append(time.process_time())
        return request

    @property
    def is_done(self) -> bool:
        return len(self._cpu_s) == _UNTIMED_CALLS + _CALLS

    @property
    def us_per_call(self) -> float:
        return float(np.diff(self._cpu_s[_UNTIMED_CALLS:]).mean() * _US)


@contextlib.contextmanager
def _client(port: int) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether it is still calling."""
    process = multiprocessing.get_context("spawn").Process(target=_call, args=(port,), daemon=True)
    process.start()
    yield process.is_alive
    process.join()
    if process.exitcode:
        raise RuntimeError(f"the gRPC client ended with {process.exitcode}")


def our_server_us() -> float:
    echo, loop = Echo(), EventLoop()
    server = GrpcServer(loop, any_free_port(_HOST), _HOST)
    with contextlib.closing(loop), contextlib.closing(server), _client(server.port) as is_calling:
        while not echo.is_done:
            loop.wait(1)
            if not server.calls and not is_calling():
                break
            while server.calls:
                call = server.calls.popleft()
                call.answer(echo(call.request))
    return echo.us_per_call


def grpcio_server_us() -> float:
    echo = Echo()
    _, service, method = METHOD.split("/")
    methods = {method: grpc.unary_unary_rpc_method_handler(echo)}
    handler = grpc.method_handlers_generic_handler(service, methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port(f"{_HOST}:0")
    server.start()
    try:
        with _client(port):
            pass
    finally:
        server.stop(None)
    return echo.us_per_call


def _step_us(envs: Any) -> float:
    actions = np.random.default_rng(0).integers(0, 2, (_STEPS, 1))
    started = time.perf_counter()
    for action in actions:
        envs.step(action)
    return (time.perf_counter() - started) / _STEPS * _US


def added_us(with_it: Any, without_it: Any) -> float:
    """The two vector environments take turns, and are closed."""
    with contextlib.closing(with_it), contextlib.closing(without_it):
        with_it.reset(seed=0)
        without_it.reset(seed=0)
        return median(_step_us(with_it) - _step_us(without_it) for _ in range(_ROUNDS))


def in_process_step_us() -> float:
    times = []
    with EnvManager([cartpole], in_process=True, record_limit=0) as herd:
        for _ in range(_ROUNDS * _STEPS):
            times.append(time.perf_counter())
            for event in herd.poll():
                herd.act(event, {})
    return float(np.median(np.diff(times)) * _US)


def main(argv: Sequence[str] | None = None) -> int:
    options = new_parser("overheads", __doc__, has_peer=False).parse_args(argv)

    def unrecorded(factory: Callable[[], Any]) -> HerdVectorEnv:
        return HerdVectorEnv([factory], record_limit=0)

    locking = functools.partial(Locking, multiprocessing.get_context("fork").Lock())
    costs = {
        "A call to simherd's gRPC server": our_server_us(),
        "A call to grpcio's server": grpcio_server_us(),
        "Recording a CartPole": added_us(HerdVectorEnv([cartpole]), unrecorded(cartpole)),
        "Recording an 84x84x4 image": added_us(HerdVectorEnv([Frames]), unrecorded(Frames)),
        "A CartPole's step with `in_process`": in_process_step_us(),
        "Acquiring and releasing a lock": added_us(unrecorded(locking), unrecorded(cartpole)),
    }
    print_table(["Cost", "µs"], [(name, f"{us:.0f}") for name, us in costs.items()])
    return conclude([], {"microseconds": costs}, options.json)


if __name__ == "__main__":
    sys.exit(main())
