"""How many threads this process can really keep busy."""

import math
import os
from pathlib import Path


def usable_cpus(system: Path = Path("/")) -> int:
    """The smaller of the physical cores in the affinity mask and the container's CPU quota."""
    return max(1, int(min(_cores(system), _quota(system))))


def _cores(system: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # Two hardware threads of one core share its vector units, so the second only adds contention.
    cpus = system / "sys/devices/system/cpu"
    return len(
        {
            tuple(_words(cpus / f"cpu{cpu}/topology/thread_siblings_list")) or cpu
            for cpu in os.sched_getaffinity(0)
        }
    )


def _quota(system: Path) -> float:
    root = system / "sys/fs/cgroup"
    # In cgroup v2 the limit may sit on this process's group or on any group above it.
    own = [Path(line[4:]) for line in _words(system / "proc/self/cgroup") if line[:4] == "0::/"]
    groups = [Path(), *own, *(parent for group in own for parent in group.parents)]
    limits = [_words(root / group / "cpu.max") for group in groups]
    limits.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    return min(
        (int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()),
        default=math.inf,
    )


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
