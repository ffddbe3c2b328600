"""Code for processors that this one is not, with their own instructions spelled out."""

import numpy as np

from mldev.kernels.jit import compiler, cpu, products


class _Arm(cpu.Cpu):
    is_x86 = False


IMITATED = {
    "like AVX-512 VNNI": cpu.Cpu("imitated", frozenset({"+avx512bw", "+avx512vl", "+avx512vnni"})),
    "like Arm with dot products": _Arm("imitated", frozenset({"+dotprod"})),
}


def _spelled_out(name, dtype, lanes, *operands):
    *total, x, weights = operands
    if "vpdpbusd" in name:
        x, weights = x.view(np.uint8), weights.view(np.int8)
    terms = x.astype(dtype) * weights.astype(dtype)
    depth = terms.lanes // lanes
    first, *others = (terms.pick(range(start, terms.lanes, depth)) for start in range(depth))
    return sum([*others, *total], first)


def imitate(name, monkeypatch):
    """Kernels get that processor's vectors, tiles and types, and LLVM fits them to this one."""
    real = compiler._machine_and_engine(cpu.host())
    monkeypatch.setattr(compiler, "_machine_and_engine", lambda _: real)
    monkeypatch.setattr(products, "intrinsic", _spelled_out)
    monkeypatch.setattr(cpu, "host", lambda: IMITATED[name])
