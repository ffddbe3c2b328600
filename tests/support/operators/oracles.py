"""What the reference runtimes give for one random operator."""

import numpy as np

from support.operators import arithmetic, movement
from support.operators.draw import Draw
from support.tflite import Op, Tensor, build, micro, reference

MAKERS = arithmetic.MAKERS | movement.MAKERS

# LiteRT lacks these. They only move or compare values, so its float32 kernels serve.
THROUGH_FLOAT = {
    "ARG_MAX": ("int16", "int64"),
    "ARG_MIN": ("int16", "int64"),
    "DEPTH_TO_SPACE": ("int16", "bool"),
    "ONE_HOT": ("int16",),
    "PACK": ("bool",),
    "RESIZE_NEAREST_NEIGHBOR": ("int64",),
    "SPACE_TO_DEPTH": ("int16", "bool"),
    "SPLIT": ("bool",),
    "SPLIT_V": ("bool",),
    "UNPACK": ("int64",),
    "ZEROS_LIKE": ("int8", "uint8", "int16", "bool"),
}


class Trial:
    """A random model of one operator, cases for it, and LiteRT as its `oracle`."""

    def __init__(self, name, dtype, seed, late=False):
        self._draw = Draw(name, dtype, seed, late)
        self.op = MAKERS[name](self._draw)
        self.cases = self._draw.cases(self.op)
        self._ops = [self.op]
        self._inputs = [x for x in dict.fromkeys(self.op.inputs) if x.data is None]
        if not self._inputs:  # A model needs one.
            self._inputs = [Tensor((1,))]
            self._ops.append(Op("ABS", self._inputs, [Tensor((1,))]))
            self.cases = [[np.ones(1, np.float32)]] * 2

    def model(self):
        return build(*self._ops)

    def declare_shapes(self):
        for tensor, value in zip(self.op.outputs, self.oracle(None, self.cases[0]), strict=False):
            tensor.shape = value.shape
        return self.model()

    def oracle(self, _, case):
        draw = self._draw
        if draw.dtype not in THROUGH_FLOAT.get(draw.name, ()):
            return self._mended(reference(self.model(), case), case)
        self._retype("float32")
        floats = [np.asarray(x, tensor.dtype) for x, tensor in zip(case, self._inputs, strict=True)]
        outputs = reference(self.model(), floats)
        self._retype(draw.dtype)
        return [y.astype(tensor.dtype) for y, tensor in zip(outputs, self.op.outputs, strict=True)]

    def micro_oracle(self, model, case):
        return self._mended(micro(model, case), case)

    def _mended(self, outputs, case):
        """The references overflow a shift count for many quotients that round to 0."""
        if not (self._draw.name == "DIV" and self._draw.quantized):
            return outputs
        given, (y,) = dict(zip(self._inputs, case, strict=True)), self.op.outputs
        a, b = (
            np.subtract(given.get(x, x.data), x.zero_point, dtype=float) * x.scale
            for x in self.op.inputs
        )
        return [np.where(np.abs(a / b) < y.scale / 2, y.zero_point, outputs[0])]

    def _retype(self, dtype):
        for tensor in self._draw.data_tensors:
            tensor.dtype = dtype
            tensor.data = None if tensor.data is None else tensor.data.astype(dtype)
