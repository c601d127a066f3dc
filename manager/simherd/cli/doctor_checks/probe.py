"""Loads and exercises the numeric libraries. Run as a child, since that can kill a process.

Prints one JSON line after loading and one after computing.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import importlib
import json
import os
import re
import sys

import psutil

_TRAINER_IMPORTS = ("numpy", "torch", "onnx", "hpack", "PIL.Image", "torch.utils.tensorboard")
_OPENMP = re.compile(r"(lib)?(iomp5|omp|gomp|vcomp)(md|140)?([-.]|$)", re.IGNORECASE)


def main() -> None:
    faulthandler.enable()
    for module in (*_TRAINER_IMPORTS, "simherd.unity.messages.communicator_pb2"):
        importlib.import_module(module)
    _say(openmp=_openmp_runtimes())

    import numpy as np
    import torch

    # Large enough for each library to start its threads, which is when two runtimes collide.
    values = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    weights = torch.tensor(values, requires_grad=True)
    product = weights @ weights
    torch.nn.functional.silu(product).sum().backward()
    agrees = np.allclose(product.detach().numpy(), values @ values, atol=1e-2)
    gpus = []
    with contextlib.suppress(Exception):  # The check of the device says what is wrong with CUDA.
        gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    _say(openmp=_openmp_runtimes(), agrees=bool(agrees), threads=torch.get_num_threads(), gpus=gpus)


def _say(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def _openmp_runtimes() -> list[str]:
    return sorted({path for path in _loaded_libraries() if _OPENMP.match(os.path.basename(path))})


def _loaded_libraries() -> list[str]:
    if sys.platform == "darwin":
        loader = ctypes.CDLL(None)
        loader._dyld_get_image_name.restype = ctypes.c_char_p
        names = map(loader._dyld_get_image_name, range(loader._dyld_image_count()))
        return [os.fsdecode(name) for name in names if name]
    else:  # noqa: RET505 - mypy skips only branches, not the code after a return.
        return [mapping.path for mapping in psutil.Process().memory_maps()]


if __name__ == "__main__":
    main()
