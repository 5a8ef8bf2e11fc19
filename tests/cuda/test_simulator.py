"""The simulator's instructions and counts, on kernels that are small enough to count by hand."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from qcompile.lowering.cuda import toolchain
from tests.cuda.counts import Traffic, counted_in
from tests.support import programs

PACKAGE = Path(toolchain.__file__).parents[2]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    programs.require("g++")
    path, source = tmp_path_factory.mktemp("cuda") / "kernels.so", Path(__file__).parent
    headers = (PACKAGE / name for name in (*toolchain._HEADER_FOLDERS, "host/support"))
    flags = [*(f"-I{folder}" for folder in headers), "-DBLOCK_THREADS=256", "-shared"]
    subprocess.check_call(
        ["g++", *flags, *toolchain._SIMULATOR_FLAGS, source / "simulated.cu", "-o", path]
    )
    library = ctypes.CDLL(path)

    def launch(name, given, number, error="no error"):
        function, result = library[f"run_{name}"], torch.zeros(8192, dtype=torch.uint8)
        function.restype = ctypes.c_char_p
        arguments = (ctypes.c_int64 * 3)(given.data_ptr(), result.data_ptr(), number)
        text, (counts,) = counted_in(library, lambda: function(arguments))
        assert text.decode() == error
        return result, counts

    return launch


@pytest.mark.parametrize(
    ("stride", "sectors", "conflicts"), [(0, 1, 0), (1, 4, 0), (2, 8, 1), (32, 32, 31), (33, 32, 0)]
)
def test_sectors_and_conflicts_are_counted_for_each_warp(run, stride, sectors, conflicts):
    _, counts = run("strided", torch.zeros(256 * 33), stride)
    assert counts.loads == Traffic(8, 8 * sectors, 8 * (128 if stride else 4))
    assert counts.stores == Traffic(8, 16, 512)
    assert (counts.shared_requests, counts.bank_conflicts) == (8, 8 * conflicts)


@pytest.mark.parametrize(("pitch", "conflicts"), [(16, 0), (64, 3), (80, 0), (128, 7)])
def test_wide_accesses_conflict_within_eight_lanes(run, pitch, conflicts):
    assert run("wide_shared", torch.zeros(1), pitch)[1].bank_conflicts == 8 * 4 * conflicts


def test_bad_accesses_of_shared_memory_are_errors(run):
    run("wide_shared", torch.zeros(1), 8, "misaligned address")
    run("wide_shared", torch.zeros(1), 512, "an access outside shared memory")


@pytest.mark.parametrize("pending", range(3))
def test_copies_land_only_at_their_wait(run, pending):
    given = torch.randint(1, 100, (2, 256, 16), dtype=torch.uint8)
    result, counts = run("copies", given, pending)
    given[:, 1::2] = 0
    landed = [torch.equal(*pair) for pair in zip(result.view_as(given), given, strict=True)]
    assert landed == [pending < 2, pending < 1] and counts.loads.bytes == 4096


@pytest.mark.parametrize("form", range(4))
def test_matrices_are_loaded_and_multiplied(run, form):
    a, b = (torch.randint(-99, 99, shape).float() for shape in ((16, 16), (16, 8)))
    given = torch.cat([a.flatten(), (b if form % 2 else b.T).flatten()])
    result, counts = run("product", given.to(torch.bfloat16 if form // 2 else torch.float16), form)
    assert torch.equal(result.view(torch.float32)[:128].view(16, 8), a @ b)
    assert counts.matrix_products == 1


def test_tensor_cores_cut_small_products_off(run):
    a, b = torch.zeros(16, 16), torch.ones(8, 16)
    a[0, :3], a[1, :3] = torch.tensor([[1, -1, 2.0**-24], [1, -1, 2.0**-25]])
    a[2, 0], a[2, 1], a[2, 8] = 1, -1, 2.0**-25  # in the second eight
    result, _ = run("product", torch.cat([a.flatten(), b.flatten()]).bfloat16(), 2)
    assert result.view(torch.float32)[:24:8].tolist() == [2.0**-24, 0, 2.0**-25]
