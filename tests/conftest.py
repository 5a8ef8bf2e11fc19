import os
import platform

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import qcompile
from qcompile.host import compilers
from tests.support import programs

# `--hypothesis-profile=long` hunts with fresh seeds; the default is seeded and quick.
# Each example is a compilation, so shrinking one would take minutes.
_COMMON = {
    "phases": [Phase.explicit, Phase.generate],
    "deadline": None,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=30, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=int(os.environ.get("EXAMPLES", "500")), **_COMMON)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _no_disk_cache():
    os.environ["QCOMPILE_CACHE_DIR"] = ""


@pytest.fixture(autouse=True, scope="session")
def _skipping_without_compilers():
    """Nearly every test needs a C compiler. One that needs C++ shows that by simulating CUDA."""
    try:
        compilers.c_compiler(platform.machine())
    except qcompile.Error:
        programs.require("gcc")
    with pytest.MonkeyPatch.context() as patch:
        try:
            compilers.cpp_compiler()
        except qcompile.Error:
            patch.setattr(compilers, "cpp_compiler", lambda: programs.require("g++") or ["g++"])
        yield


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    torch.compiler.reset()
