"""The processor that code is generated for."""

import functools
import platform
from typing import Any

import attrs
import numpy as np

from mldev.kernels.forks import no_fork
from mldev.kernels.jit import multipliers
from mldev.kernels.jit.multipliers import Multiplier


@attrs.frozen
class Cpu:
    """`name` and `features` are LLVM's, and a feature starts with "+" or "-"."""

    name: str
    features: frozenset[str]

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features

    @property
    def is_x86(self) -> bool:
        return platform.machine().lower() in ("x86_64", "amd64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def masks_stores(self) -> bool:
        """Whether one instruction stores only some of a vector's lanes."""
        return self.has("avx512bw")

    @property
    def short_multiplier(self) -> Multiplier:
        """The quickest one for int16 values."""
        return multipliers.X86_SHORTS if self.is_x86 else multipliers.SHORTS

    @property
    def byte_multiplier(self) -> Multiplier | None:
        """One for bytes that never saturates, if there is one."""
        if (self.has("avx512vnni") and self.has("avx512vl")) or self.has("avxvnni"):
            return multipliers.X86_BYTES
        return multipliers.ARM_BYTES if self.has("dotprod") else None

    @property
    def adds_faster(self) -> bool:
        """Whether three units add vectors of integers, and only one multiplies them."""
        return self.name in ("znver1", "znver2") and self.has("avx2")

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


@functools.cache
def host() -> Cpu:
    """The processor that runs this process."""
    with no_fork:
        import llvmlite.binding as llvm  # Only native models pay for LLVM.

        name = llvm.get_host_cpu_name()
        try:
            features = llvm.get_host_cpu_features().flatten().split(",")
        except RuntimeError:  # On some systems LLVM knows only the name, which implies the rest.
            features = []
    # On Arm, LLVM leaves out the dot product, and NumPy finds it.
    extensions: Any = np.show_config(mode="dicts").get("SIMD Extensions", {})
    if "ASIMDDP" in (*extensions.get("baseline", ()), *extensions.get("found", ())):
        features.append("+dotprod")
    return Cpu(name, frozenset(filter(None, features)))
