"""Seeds and a target for fuzzing the readers of dumps and samples."""

import contextlib
import io

import numpy as np

from mldev.debugging import compare, debug_lines, trace
from mldev.debugging.tracing import read_inputs
from mldev.demo import tone_samples, tones_model
from mldev.errors import ValidationError
from mldev.loaders import load_graph

GRAPH = load_graph(tones_model())
CLIP, _ = tone_samples(1)


def seed_files():
    records = trace(GRAPH, CLIP)
    arrays = {"audio": CLIP} | {record.layer_name: record.value for record in records}
    streams = [io.BytesIO() for _ in range(3)]
    np.save(streams[0], CLIP)
    np.savez(streams[1], **arrays)
    np.savez_compressed(streams[2], **arrays)
    return [*(stream.getvalue() for stream in streams), "\n".join(debug_lines(records)).encode()]


def read_damaged(folder, data):
    """Any bytes are read or refused with a ValidationError. True if they were read as a dump."""
    path = folder / "audio.npy"
    path.write_bytes(data)
    with contextlib.suppress(ValidationError):
        read_inputs(GRAPH, [path], convert_floats=True)
    try:
        compare(GRAPH, [CLIP], path)
    except ValidationError:
        return False
    return True
