"""The limits that control groups, and so containers, put on this process's use of the CPUs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def cpu_quotas(process: Path = Path("/proc/self")) -> Iterator[float]:
    """In CPUs: that of the process's own group and of each group above it, in cgroup v1 or v2."""
    with suppress(OSError):
        lines = (
            line.split(":", 2)
            for line in (process / "cgroup").read_text(errors="replace").splitlines()
        )
        groups = {name: path for _, names, path in lines for name in names.split(",")}
        for line in (process / "mountinfo").read_text(errors="replace").splitlines():
            (_, _, _, root, mount), (kind, *_, options) = (
                line.split()[:5],
                line.split(" - ")[1].split(),
            )
            is_v1 = kind == "cgroup" and "cpu" in options.split(",")
            if is_v1 or kind == "cgroup2":
                own = PurePosixPath(groups.get("cpu" if is_v1 else "", root))
                inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
                for group in (inner, *inner.parents):
                    yield from _quota(Path(mount, group), is_v1)


def _quota(folder: Path, is_v1: bool) -> Iterator[float]:
    names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
    with suppress(OSError, ValueError):  # no limit reads "max" in v2, and -1 in v1
        quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
        if quota > 0:
            yield quota / period
