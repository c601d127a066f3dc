import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap no other test has shaped.
STRANDS_MEMORY = """
import psutil, sys
from simherd.training.heap import HeapTrimmer

trimmer, process = HeapTrimmer(), psutil.Process()
blocks = [b"x" * 100_000 for _ in range(10 * int(sys.argv[1]))]
kept = blocks[9::10]
del blocks
before = process.memory_info().rss
trimmer.trim_if_grown()
print((before - process.memory_info().rss) // 10**6)
"""


def megabytes_returned_of(megabytes):
    command = [sys.executable, "-c", STRANDS_MEMORY, str(megabytes)]
    return int(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_freed_memory_between_live_blocks_is_returned_once_there_is_much():
    assert megabytes_returned_of(200) > 150
    assert megabytes_returned_of(50) < 10
