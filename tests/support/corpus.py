"""The folder of real models that MLDEV_MODEL_DIR names, and their expected results."""

import os
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from support import tflite


def model_paths(*folders):
    """The .tflite files in these folders of the corpus. There are none without it."""
    root = os.environ.get("MLDEV_MODEL_DIR")
    return [path for name in folders if root for path in sorted(Path(root, name).glob("*.tflite"))]


def acceptable_to_litert(path):
    """The file, except that biases of rank 1 do not claim to be quantized along axis 3."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    wrong = [
        tensor.quantization
        for tensor in model.subgraphs[0].tensors
        if tensor.quantization and tensor.quantization.quantizedDimension and len(tensor.shape) == 1
    ]
    for quantization in wrong:
        quantization.quantizedDimension = 0
    return tflite.pack(model) if wrong else path.read_bytes()


class Expected:
    """A model's stored cases. Each of `inputs` and `outputs` has a list of arrays per case."""

    def __init__(self, path):
        with np.load(path.with_suffix(".npz")) as stored:
            self.tolerances = stored["atol"]
            self.inputs, self.outputs = (self._cases(stored, role) for role in ("input", "output"))

    @staticmethod
    def _cases(stored, role):
        count = sum(name.startswith(f"{role}_") for name in stored)
        columns = [stored[f"{role}_{index}"] for index in range(count)]
        return [[np.atleast_1d(array) for array in case] for case in zip(*columns, strict=True)]

    def check(self, case, outputs):
        for actual, wanted, atol in zip(outputs, self.outputs[case], self.tolerances, strict=True):
            np.testing.assert_allclose(actual, wanted, 0, atol, strict=True)
