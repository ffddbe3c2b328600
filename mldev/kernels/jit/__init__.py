"""Kernels that are generated for this CPU, from Python, through llvmlite.

At load, a layer's function runs once on `View`s in place of arrays. Each step that computes or
moves data adds a call of one of three kernels to a `Program`, which later runs them all without
the GIL. `view` and `formula` never import llvmlite, so any module may import those two.
"""
