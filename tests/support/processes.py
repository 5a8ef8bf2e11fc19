"""Runs Python as on a machine that has NumPy and qcompile, and nothing else."""

import os
import subprocess
import sys

_ONLY_NUMPY = """
import sys
class OnlyNumpy:
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "qcompile"}:
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, OnlyNumpy)
"""


def run_without_compiler(code, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", _ONLY_NUMPY + code, *map(str, arguments)],
        env=os.environ | {"PATH": "", "CC": "absent"} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
