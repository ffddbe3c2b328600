"""Graphs of workloads, and the ways to build them."""

from mldev.graph.builder import GraphBuilder, GraphTensor
from mldev.graph.graph import Graph
from mldev.graph.native import TraceRecord

__all__ = ["Graph", "GraphBuilder", "GraphTensor", "TraceRecord"]
