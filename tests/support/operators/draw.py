"""Random one-operator models."""

import zlib

import numpy as np

from support.tflite import Tensor, constant, random_values

TYPES = ("float32", "int8", "uint8", "int16", "int32", "int64", "bool")
QUANTIZED = ("int8", "uint8", "int16")


class Draw:
    """Draws the parts of one operator whose data has type `dtype`.

    With `late`, shape operands are inputs of the model and not constants.
    """

    def __init__(self, name, dtype, seed, late=False):
        self.name, self.dtype, self.late = name, dtype, late
        self.rng = np.random.default_rng([zlib.crc32(f"{name} {dtype}".encode()), seed])
        self.quantized = dtype in QUANTIZED
        self.data_tensors = []
        self._samplers = {}

    def integer(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def choice(self, options):
        return options[self.integer(0, len(options) - 1)]

    def shape(self, lowest_rank=1, highest_rank=4, largest=6):
        return [self.integer(1, largest) for _ in range(self.integer(lowest_rank, highest_rank))]

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance(0.4):
            return shape
        return [1 if self.chance(0.3) else size for size in shape[self.integer(0, len(shape)) :]]

    def quantization(self, dtype=None):
        """A scale and zero point whose real values span between 1 and 30."""
        dtype = dtype or self.dtype
        if dtype not in QUANTIZED:
            return None, 0
        limits = np.iinfo(dtype)
        scale = float(np.float32(30 ** self.rng.random() / 2**limits.bits))
        return scale, 0 if dtype == "int16" else self.integer(limits.min, limits.max)

    def tensor(self, shape=(), quantization=None, dtype=None, values=None, fixed=False):
        """A tensor, or a constant if `fixed`. `values(tensor, array)` may amend its values."""
        tensor = Tensor(shape, dtype or self.dtype, *(quantization or self.quantization(dtype)))
        amend = values or (lambda _, array: array)
        self._samplers[tensor] = lambda: np.asarray(
            amend(tensor, random_values(self.rng, tensor)), tensor.dtype
        )
        if fixed:
            tensor.data = self._samplers[tensor]()
        if dtype is None:
            self.data_tensors.append(tensor)
        return tensor

    def like(self, other, shape=(), **options):
        """A tensor with the quantization of `other`."""
        return self.tensor(shape, (other.scale, other.zero_point), **options)

    def indices(self, shape, sizes, dtype="int32", fixed=False):
        def values(*_):
            return self.rng.integers(0, sizes, shape)

        return self.tensor(shape, dtype=dtype, values=values, fixed=fixed)

    def operand(self, values, dtype="int32"):
        array = np.array(values, dtype)
        if self.late:
            return self.tensor(array.shape, dtype=dtype, values=lambda *_: array)
        return constant(array)

    def cases(self, op, count=3):
        inputs = [tensor for tensor in dict.fromkeys(op.inputs) if tensor and tensor.data is None]
        return [[self._samplers[tensor]() for tensor in inputs] for _ in range(count)]
