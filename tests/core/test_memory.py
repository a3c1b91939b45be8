import os
import platform

import pytest

from dfq_mm.core.memory import has_room
from tests.runs import python

# In a process of its own, whose heap holds no free block that is large enough already.
RESIDENT = """
import pathlib, resource, torch
from dfq_mm.core.memory import keeping_freed_memory

def megabytes():
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() >> 20

start = megabytes()
with keeping_freed_memory(torch.device("cpu")) as after_step:
    after_step()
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


@pytest.mark.parametrize(
    ("available", "group", "limits", "expected"),
    [
        (13, "0::/job/step", {"job/step/memory.max": "max"}, True),
        (11, "0::/", {}, False),
        (500, "0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8 << 30}, False),
        (500, "0::/", {"memory.max": 16 << 30}, True),
        (500, "0::/", {"memory.max": 16 << 30, "memory.stat": f"anon {8 << 30}"}, False),
        (500, "0::/", {"memory.max": 16 << 30, "memory.stat": f"anon 9\nfile {8 << 30}"}, True),
        (500, "3:cpu:/job\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 8 << 30}, False),
    ],
)
def test_a_peak_of_6_gb_needs_12_on_the_machine_and_in_its_job(
    available, group, limits, expected, tmp_path
):
    files = {
        "proc/meminfo": f"MemTotal: {600 << 20} kB\nMemAvailable:  {available << 20} kB",
        "proc/self/status": f"VmHWM:\t {6 << 20} kB\nVmRSS:\t 1000 kB",
        "proc/self/cgroup": group,
        **{f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()},
    }
    assert not has_room(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert has_room(tmp_path) == expected
