"""How threads share the pieces of a launch."""

import subprocess
from pathlib import Path

import pytest

from qcompile.host import support

FOLDER = Path(support.__file__).parent


@pytest.mark.parametrize("threads", [2, 3, 20])
def test_each_piece_runs_once_and_after_the_launch_before(threads, tmp_path):
    sources = Path(__file__).with_name("launches.c"), FOLDER / "pool.c"
    program = tmp_path / "launches"
    subprocess.run(["cc", "-O2", "-pthread", f"-I{FOLDER}", *sources, "-o", program], check=True)
    subprocess.run([program, str(threads)], check=True, timeout=120)
