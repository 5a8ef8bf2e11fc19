import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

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


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    torch.compiler.reset()
