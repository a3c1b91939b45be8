import os
import platform

import pytest

from tests.runs import python

# In a process of its own, whose heap holds no free block that is large enough already.
RESIDENT = """
import pathlib, resource, torch
from dfq_mm.core.memory import keeping_freed_memory

def megabytes():
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() >> 20

start = megabytes()
with keeping_freed_memory(torch.device("cpu")):
    torch.ones(25 << 20)
    print(megabytes() - start)
print(megabytes() - start)
torch.ones(25 << 20)
print(megabytes() - start)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's malloc")
@pytest.mark.parametrize(("variables", "kept"), [({}, 100), ({"MALLOC_MMAP_MAX_": "1000"}, 0)])
def test_freed_memory_is_kept_within_the_context_alone_and_the_users_tuning_wins(variables, kept):
    printed = python("-c", RESIDENT, env=os.environ | variables).stdout
    assert [*map(int, printed.split())] == pytest.approx([kept, 0, 0], abs=20)
