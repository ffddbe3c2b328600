import platform

import numpy as np
import pytest

from mldev.kernels.jit import cpu
from support.processors import IMITATED, imitate

# LLVM's name for each, and the features that tell them apart.
PROCESSORS = {
    "x86_64": {
        "x86-64": ["sse2"],
        "x86-64-v3": ["avx2", "fma"],
        "x86-64-v4": ["avx512bw"],
        "alderlake": ["avx2", "avxvnni"],
        "haswell": ["avx2", "avx512vl", "avx512vnni"],  # Alder Lake's kernels, for other CPUs.
    },
    "aarch64": {"cortex-a53": []},
}.get(platform.machine(), {})


@pytest.fixture(params=["host", *PROCESSORS, *IMITATED])
def processor(request, monkeypatch):
    """Generate code for this processor, an older one whose code it can run, or an imitated one."""
    if request.param in IMITATED:
        imitate(request.param, monkeypatch)
    elif (features := PROCESSORS.get(request.param)) is not None:
        if not all(map(cpu.host().has, features)):
            pytest.skip(f"needs {features}")
        older = cpu.Cpu(request.param, frozenset(f"+{feature}" for feature in features))
        monkeypatch.setattr(cpu, "host", lambda: older)


@pytest.fixture
def rng(request):
    """Seeded by the test's name."""
    return np.random.default_rng(list(request.node.name.encode()))
