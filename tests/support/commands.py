"""Run commands in this process, and small models for them."""

import contextlib
import io
import json
from dataclasses import dataclass

import numpy as np

from mldev.cli import invoke
from support.tflite import Op, Tensor, build, constant, reference


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def assert_refused(self, *words, status=2):
        """One line on stderr, which holds all the words."""
        assert (self.status, self.out, self.err.count("\n")) == (status, "", 1), self
        for word in words:
            assert word in self.err, self.err


def mldev(line, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = invoke([*line.split(), *map(str, arguments)])
    return Outcome(status, out.getvalue(), err.getvalue())


def litert_outputs(model, *inputs):
    """LiteRT's outputs for samples joined on axis 0."""
    cases = [reference(model, [x[i : i + 1] for x in inputs]) for i in range(len(inputs[0]))]
    return [np.concatenate(column) for column in zip(*cases, strict=True)]


def two_way_model(rows=1):
    """Float inputs a and b; outputs sum = a + b, and more = sum + [1, 2, 3]."""
    a, b, total, more = (Tensor((rows, 3), name=name) for name in ("a", "b", "sum", "more"))
    return build(
        Op("ADD", [a, b], [total], "AddOptions"),
        Op("ADD", [total, constant([1, 2, 3], "float32")], [more], "AddOptions"),
        outputs=[total, more],
    )
