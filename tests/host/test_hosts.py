"""Processes, threads and machines that are less forgiving than the usual ones."""

import math
import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from transformers.modeling_outputs import BaseModelOutput

import qcompile
from qcompile import api, cache
from qcompile.host import compilers, processor
from qcompile.host.quotas import cpu_quotas
from qcompile.runtime.calls import threads
from qcompile.targets import find_target
from tests.support import c_runner
from tests.support.graphs import assert_same, codes, dq
from tests.support.onnx_graphs import model_of


def run(program, *arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    return subprocess.check_output(
        [sys.executable, "-c", program, *arguments], text=True, timeout=120, env=environment
    )


def test_a_small_stack_and_a_python_without_memfd_create(tmp_path):
    w, x = codes(64, 14336, dtype=torch.int8), codes(16, 14336)
    compiled = qcompile.compile(lambda x: dq(x, 1.0, 3) @ dq(w, 1.0, 0).t(), (x,))
    compiled.save(tmp_path / "model.qcm")
    program = """
import os, sys, threading, numpy as np
vars(os).pop("memfd_create", None)
import qcompile
model, x = qcompile.load(sys.argv[1]), np.full((16, 14336), 4, np.uint8)
threading.stack_size(48 << 10)
threading.Thread(target=lambda: print(model(x)[0, 0])).start()
"""
    assert float(run(program, tmp_path / "model.qcm")) == w[0].sum()


@pytest.mark.slow
def test_a_worker_that_was_forked_before_the_import(tmp_path):
    qcompile.compile(torch.neg, (torch.ones(1 << 20),)).save(tmp_path / "model.qcm")
    program = """
import os, signal, sys, numpy as np, torch
torch.ones(1 << 22).exp()
if not os.fork():
    signal.alarm(30)
    import qcompile
    print(qcompile.load(sys.argv[1])(np.ones(1 << 20, np.float32)).sum(), flush=True)
    os._exit(0)
os.wait()
"""
    assert float(run(program, tmp_path / "model.qcm")) == -(1 << 20)


@pytest.mark.slow
def test_a_write_that_fails_is_an_error():
    program = """
import resource, signal, torch, qcompile
qcompile.compile(torch.neg, (torch.ones(2),))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
try:
    qcompile.compile(torch.abs, (torch.ones(2),))
except qcompile.Error as error:
    print(error)
"""
    assert "ulimit -f" in run(program)


def test_a_full_disk_is_an_error(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(qcompile.Error, match=r"TMPDIR.*No space"):
        qcompile.compile(torch.neg, (torch.ones(2),))


def test_compiling_from_several_threads():
    x = torch.rand(5, 4)
    with ThreadPoolExecutor(3) as pool:
        models = list(
            pool.map(lambda n: qcompile.compile(lambda x: (x * n).flip(1), (x,)), range(6))
        )
    assert_same([model(x) for model in models], [(x * n).flip(1) for n in range(6)])


def test_the_scratch_of_one_large_call_is_given_back():
    compiled = qcompile.compile(
        lambda x: (x @ x.t()) @ x, (torch.ones(20, 2),), dynamic_shapes=({0: Dim.AUTO},)
    )
    kept = []
    for rows in (4000, 20):
        compiled(torch.ones(rows, 2))
        kept.append(sum(x.block.size for x in compiled.runner._scratch._free))
    assert kept[0] > 60 << 20 > 32 << 20 > kept[1]


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """Prints the header's counts: 64 cores within the quotas, usable cores, and threads."""
    source = tmp_path_factory.mktemp("counter") / "counter.c"
    source.write_text("""#include "qcompile.h"
int main(int count, char** folders) {
  printf("%lld ", qcm_within_quotas_(folders[1], 64));
  printf("%lld %d", qcm_usable_cores_(folders[1], folders[count - 1]), (int)qcm_threads_(0));
}
""")
    c_runner.build(source, source.with_suffix(""))
    return source.with_suffix("")


@pytest.mark.parametrize(
    ("group", "mount", "files", "expected"),
    [
        (
            "0::/a/b",
            "/ {} rw - cgroup2 none rw",
            {"a/b/cpu.max": "max 100", "a/cpu.max": "250 100"},
            [2.5],
        ),
        ("0::/", "/ {} rw shared:1 - cgroup2 none rw", {"cpu.max": "300 100"}, [3]),
        (
            "4:cpu,cpuacct:/docker/x\n0::/",
            "/docker/x {} rw - cgroup cgroup rw,cpu,cpuacct",
            {"cpu.cfs_quota_us": "50", "cpu.cfs_period_us": "100"},
            [0.5],
        ),
        (
            "4:cpu:/",
            "/ {} rw - cgroup x rw,cpu",
            {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "9"},
            [],
        ),
    ],
)
def test_quotas(group, mount, files, expected, counter, tmp_path):
    for name, text in {
        **files,
        "cgroup": group,
        "mountinfo": "1 2 0:3 " + mount.format(tmp_path),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpu_quotas(tmp_path)) == expected
    counted = subprocess.check_output([counter, tmp_path, tmp_path], text=True).split()
    assert int(counted[0]) == min([64, *map(math.ceil, expected)])
    assert int(counted[1]) == processor.usable_cores(tmp_path, tmp_path)


def test_two_threads_of_a_core_count_once_also_in_c(counter, tmp_path):
    for cpu in os.sched_getaffinity(0):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text("0-4095\n")
    counted = subprocess.check_output([counter, tmp_path, tmp_path], text=True).split()
    assert int(counted[1]) == processor.usable_cores(tmp_path, tmp_path) == 1


@pytest.mark.parametrize("stated", [None, "", "3", "5,2", "0", "-2", "900", "many"])
def test_c_and_python_take_the_same_number_of_threads(stated, counter, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if stated is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", stated)
    counted = subprocess.check_output([counter, "", ""], text=True).split()
    assert int(counted[2]) == threads.default_count.__wrapped__()


def test_only_the_host_package_names_the_systems_files():
    root = Path(qcompile.__file__).parent
    outside = (x for x in root.rglob("*.py") if x.relative_to(root).parts[0] != "host")
    pattern = r"/proc/|/sys/|sched_getaffinity|register_at_fork|CDLL\(None"
    assert [x.name for x in outside if re.search(pattern, x.read_text())] == []


def test_the_cache_key_covers_the_toolchain(monkeypatch):
    captured, keys = api.capture(torch.neg, (torch.ones(2),)), set()
    for owner, name, value in (
        (compilers, "_version", compilers._version),
        (compilers, "_version", lambda *_: "newer"),
        (compilers.platform, "libc_ver", lambda: ("glibc", "9.9")),
    ):
        monkeypatch.setattr(owner, name, value)
        keys.add(cache.key_of(captured, find_target("cpu")))
    assert len(keys) == 3


def test_an_artifact_has_no_folder_and_its_result_takes_positions(tmp_path):
    x, rows = codes(5, 3), torch.tensor([1, 2])
    compiled = qcompile.compile(lambda x, i: BaseModelOutput(last_hidden_state=dq(x)[i]), (x, rows))
    compiled.save(tmp_path / "model.qcm")
    assert str(Path(__file__).parents[1]).encode() not in (tmp_path / "model.qcm").read_bytes()
    loaded = qcompile.load(tmp_path / "model.qcm")
    assert loaded.report.folded[0].location.startswith("test_hosts.py:")
    result = loaded(x, rows)
    assert_same(
        [result[0], result[-1], *result[:1], result.last_hidden_state], [compiled(x, rows)[0]] * 4
    )


def test_a_refusal_has_one_line_for_each_op():
    chain = " ".join(f"t{n + 1} = com.microsoft.Odd(t0)" for n in range(36))
    with pytest.raises(
        qcompile.UnsupportedError, match=r"ops:\n  Odd \(node 't1'\), the first of 36: [^\n]*$"
    ):
        qcompile.compile(model_of(f"(float[n] t0) => (float[n] t36) {{ {chain} }}"))
    with pytest.raises(qcompile.UnsupportedError) as caught:
        qcompile.compile(
            lambda x: torch.cond(
                x.sum() > 0, lambda x: torch.special.bessel_j0(x), lambda x: x + 1, (x,)
            ),
            (torch.ones(3),),
        )
    assert __file__ in str(caught.value) and "site-packages" not in str(caught.value)


def test_the_two_distributions_have_one_version_and_agree_on_dependencies():
    root = Path(__file__).parents[2]
    full, small = (
        tomllib.loads((x / "pyproject.toml").read_text())["project"]
        for x in (root, root / "runtime")
    )
    assert full["dynamic"] == small["dynamic"] == ["version"]
    assert set(small["dependencies"]) < set(full["dependencies"])
