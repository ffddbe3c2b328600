"""A file or another runtime becomes a Graph."""

from mldev.loaders.load import ModelSource, load_graph

__all__ = ["ModelSource", "load_graph"]
