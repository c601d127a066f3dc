"""Owns a herd of one until it is killed. Usage: owner.py HOW LOG_DIR PORT PLAYER [ARGUMENT...]"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from simherd import EnvManager, UnityPlayer

how, log_dir, port, path, *arguments = sys.argv[1:]


def start():
    herd = EnvManager([UnityPlayer(path, args=arguments, base_port=int(port))], log_dir=log_dir)
    return herd, herd.poll()[0]


if how == "thread":
    with ThreadPoolExecutor(1) as short_lived:
        herd, event = short_lived.submit(start).result()
else:
    herd, event = start()

if how == "fork":
    if (leaver := os.fork()) == 0:
        sys.exit()
    os.waitpid(leaver, 0)
    if os.fork() == 0:  # Outlives the owner, with copies of all its descriptors.
        sys.stdin.read()
        os._exit(0)

herd.act(event, {})
(event,) = herd.poll()
print(event.kind.name, herd.workers[0].pid, herd.workers[0].simulator_pid, flush=True)
herd.act(event, {})
sys.stdin.read()
