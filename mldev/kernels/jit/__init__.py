"""Kernels that are generated for this CPU, from Python, through llvmlite.

At load, a layer's function runs once on `View`s in place of arrays. Each step that computes or
moves data becomes a call of one of a few kernels, and an `Executable` later runs them all without
the GIL. From the top down:

- `view`, `formula`, `multipliers`, `cpu`, `memory`: what layers use. They do not import llvmlite.
- `lazy`: the way from those to the rest, which do.
- `executable`, `builder`, `matrices`, `fusion`: from views to calls, and on to a function.
- `calls`: how a kernel gets its operands, and the one check that keeps it within them.
- `elementwise`, `products`: the kernels.
- `evaluation`: the code of a formula.
- `value`, `address`, `flow`: Python operators and blocks that write vector code.
- `writer`, `compiler`: llvmlite.
"""
