"""Environments that share state through `multiprocessing`, or have children of their own."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
from functools import partial
from multiprocessing.managers import SyncManager
from multiprocessing.shared_memory import SharedMemory

import psutil
import pytest

from simherd import EnvExitedError, UsageError
from simherd.adapters.gymnasium import HerdVectorEnv
from simherd.python_envs.pickling import pickle_anything
from tests.python_envs.envs import Scripted

SPAWN = multiprocessing.get_context("spawn")


def test_proxies_work_in_a_worker_and_its_replacement_and_no_key_shows(tmp_path):
    class Sharing(Scripted):
        def __init__(self, nested, queue, level):
            super().__init__()
            self.nested, self.queue, self.level = nested, queue, level

        def step(self, action):
            if action:
                os._exit(1)
            self.nested["list"].append(self.level.value)
            self.queue.put("stepped")
            return super().step(action)

    keys = [bytes(multiprocessing.current_process().authkey), b"a key of its own"]
    with SPAWN.Manager() as usual, SyncManager(authkey=keys[1], ctx=SPAWN) as keyed:
        nested, queue = usual.dict(list=usual.list()), keyed.Queue()
        sources = [partial(Sharing, nested, queue, usual.Value("i", 3))]
        with contextlib.closing(HerdVectorEnv(sources, log_dir=tmp_path)) as envs:
            del sources  # Nothing else here refers to the Value.
            gc.collect()
            envs.reset()
            envs.step([0])
            envs.set_attr("level", keyed.Value("i", 4))
            for action in (0, 1, 0, 0):
                envs.step([action])
            assert (list(nested["list"]), queue.qsize()) == ([3, 4, 4], 3)
            assert envs.get_attr("level")[0].value == 4
            worker = psutil.Process(envs.workers[0].pid)
            shown = repr((worker.cmdline(), worker.environ()))
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"simherd recording" in stored
    assert [key for key in keys if key in stored] == []
    shown += stored.decode(errors="replace")
    assert [key for key in keys if key.hex() in shown or repr(key)[2:-1] in shown] == []


@pytest.mark.skipif(sys.platform == "win32", reason="it has no resource tracker")
def test_a_workers_end_does_not_delete_the_users_shared_memory():
    class Attached(Scripted):
        def clean_up_as_after_a_crash(self):
            SharedMemory(name).close()
            multiprocessing.resource_tracker._resource_tracker._stop()

    with contextlib.closing(SharedMemory(create=True, size=8)) as memory:
        name, memory.buf[0] = memory.name, 7
        with contextlib.closing(HerdVectorEnv([Attached])) as envs:
            envs.call("clean_up_as_after_a_crash")
        with contextlib.closing(SharedMemory(name)) as again:
            assert again.buf[0] == 7
        memory.unlink()


@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["fork", "spawn"])
def test_what_a_child_would_inherit_is_shared_with_a_worker_and_its_replacement(method):
    context = multiprocessing.get_context(method)
    queue, simple, event = context.Queue(), context.SimpleQueue(), context.Event()
    count, array, raw = context.Value("i", 0), context.Array("d", 2), context.RawArray("i", 2)
    ours, theirs = context.Pipe()

    class Sharing(Scripted):
        def step(self, action):
            if action:
                queue._wlock and queue._wlock.acquire()  # As if in the middle of a `put`.
                os._exit(1)
            with count.get_lock():
                count.value += 1
            array[1], raw[1] = count.value / 2, count.value
            simple.put(event.wait(0.001))
            theirs.send(theirs.recv() * 2)
            return super().step(action)

        def close(self):
            queue.put(count.value)

    with contextlib.closing(HerdVectorEnv([Sharing])) as envs:
        envs.reset()
        ours.send(1)
        envs.step([0])
        event.set()
        ours.send(2)
        for action in (1, 0, 0):
            envs.step([action])
    assert (count.value, array[:], raw[:]) == (2, [0, 1], [0, 2])
    assert [(ours.recv(), simple.get()) for _ in range(2)] == [(2, False), (4, True)]
    assert queue.get(timeout=30) == 2


def test_a_pipe_is_not_kept_open_and_a_replacement_that_lacks_it_says_so():
    ours, theirs = multiprocessing.Pipe()

    class Crashing(Scripted):
        def step(self, action):
            theirs.send("last words")
            os._exit(1)

    with contextlib.closing(HerdVectorEnv([Crashing])) as envs:
        theirs.close()
        envs.reset()
        with pytest.raises(UsageError, match=r"Manager\(\).Queue\(\)"):
            envs.set_attr("queue", multiprocessing.Queue())
        with pytest.raises(EnvExitedError, match="your script has since closed"):
            [envs.step([0]) for _ in range(2)]
    assert ours.recv() == "last words"
    with pytest.raises(EOFError):
        ours.recv()


@pytest.mark.skipif(sys.platform == "win32", reason="its semaphores have no names")
def test_a_scripts_code_can_go_to_the_environments_own_children(tmp_path):
    script = """
        import multiprocessing, pickle, sys
        from gymnasium.envs.classic_control import CartPoleEnv
        from simherd.adapters.gymnasium import HerdVectorEnv

        class Note:
            def __init__(self, value):
                self.value = value

        def main(note):
            return Note(note.value * 2)

        class Parent(CartPoleEnv):
            def doubled(self, method):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    (note,) = pool.map(main, [pickle.loads(pickle.dumps(Note(21)))])
                done.set()
                return note

        done = multiprocessing.get_context("spawn").Event()
        envs = HerdVectorEnv([Parent])
        notes = [envs.call("doubled", method)[0] for method in ("fork", "spawn")]
        print([(type(note) is Note, note.value) for note in notes], done.is_set())
        envs.close()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("[(True, 42), (True, 42)] True\n", "")


def test_a_missing_internal_of_multiprocessing_is_named_and_costs_only_sharing(monkeypatch):
    monkeypatch.delattr(multiprocessing.context, "set_spawning_popen")
    count = multiprocessing.RawValue("i", 0)
    with pytest.raises(EnvExitedError, match=r"`set_spawning_popen`, which .* lacks\. Upgrade"):
        HerdVectorEnv([lambda: count])
    assert pickle.loads(pickle_anything(lambda: 7, "f"))() == 7
