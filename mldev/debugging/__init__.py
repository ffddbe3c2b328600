"""Write every tensor of a run, and find the layer where another runtime's tensors go wrong."""

from mldev.debugging.comparison import Comparison, Finding, Verdict, compare
from mldev.debugging.differences import Difference
from mldev.debugging.tracing import debug_lines, save_trace, trace

__all__ = [
    "Comparison",
    "Difference",
    "Finding",
    "Verdict",
    "compare",
    "debug_lines",
    "save_trace",
    "trace",
]
