"""Xenova/all-MiniLM-L6-v2, for the tests that need a real ONNX model."""

import functools
import runpy
from pathlib import Path

import pytest

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


@functools.cache
def _download(filename):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(REPOSITORY, filename)
    except Exception as error:  # Its HTTP client's errors differ between releases.
        return error


def minilm_file(filename):
    """The path of one of the model's files. Skips the test where it cannot be downloaded."""
    result = _download(filename)
    if isinstance(result, Exception):
        pytest.skip(f"cannot download {REPOSITORY}: {result}")
    return result


@functools.cache
def embedding_server():
    """The names of examples/embedding_server.py."""
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "embedding_server.py"))
