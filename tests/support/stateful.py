"""Small .tflite models that keep state."""

import numpy as np

from support.tflite import Op, Tensor, add_subgraph, constant, describe, pack

TANH = 4


def running_total(shape=(1, 2), start=1, gather=False):
    """Gives `start` plus all its inputs so far, from a resource variable.

    With `gather`, the input is an int32 index of 0 to 9 that stands for itself, so that any other
    fails the step inside the runtime.
    """
    x = Tensor(shape, "int32" if gather else "float32", name="x")
    value, old, new = Tensor(shape) if gather else x, Tensor(shape), Tensor(shape, name="total")
    handle, first = (Tensor((), "resource") for _ in range(2))
    model = describe(
        Op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1),
        *[Op("GATHER", [constant(range(10), "f"), x], [value], "GatherOptions")] * gather,
        Op("VAR_HANDLE", [], [handle], "VarHandleOptions", sharedName="sum"),
        Op("READ_VARIABLE", [handle], [old]),
        Op("ADD", [old, value], [new], "AddOptions"),
        Op("ASSIGN_VARIABLE", [handle, new], []),
        outputs=[new],
    )
    add_subgraph(
        model,
        Op("VAR_HANDLE", [], [first], "VarHandleOptions", sharedName="sum"),
        Op("ASSIGN_VARIABLE", [first, constant(np.full(shape, start), "float32")], []),
    )
    return pack(model)


def _weights(rng, shape, dtype, spread=1.0):
    values = rng.uniform(-spread, spread, shape)
    if dtype == "float32":
        return constant(values, dtype)
    top = 32767 if dtype == "int16" else 127
    codes = np.round(values / spread * top).astype("int16" if dtype == "int16" else "int8")
    return constant(codes.view(dtype), scale=spread * rng.uniform(0.5, 1) / top)


def _data(rng, shape, form, scale, **fields):
    if form != "int8":
        return Tensor(shape, **fields)
    return Tensor(
        shape, "int8", scale * rng.uniform(0.7, 1.4), int(rng.integers(-30, 30)), **fields
    )


def lstm(rng, form, cifg=False, peephole=False, norm=False, projection=False, features=None):
    """`form` is "float32", "hybrid" or "int8". Sizes and options are drawn."""
    batches, steps, cells = (int(n) for n in rng.integers([1, 1, 4], [4, 5, 20]))
    features = features or int(rng.integers(1, 20))
    outputs = int(rng.integers(2, cells + 1)) if projection else cells
    integer, time_major = form == "int8", bool(rng.integers(2))
    matrix = "float32" if form == "float32" else "int8"
    leading = (steps, batches) if time_major else (batches, steps)
    x = _data(rng, (*leading, features), form, 0.02)
    y = _data(rng, (*leading, outputs), form, 1 / 128)
    state = Tensor((batches, outputs), y.dtype, y.scale, y.zero_point, variable=True)
    cell_scale = 2.0 ** -int(rng.integers(9, 16)) if integer else None
    cell = Tensor((batches, cells), "int16" if integer else "float32", cell_scale, variable=True)

    def bias(size):
        if integer:
            return constant(rng.integers(-3000, 3000, size), "int32", 1e-4)
        return _weights(rng, size, "float32")

    def per_gate(make, wanted=True, count=4):
        return [make() if wanted and (gate or not cifg) else None for gate in range(count)]

    hidden = (
        _data(rng, (0,), form, 1 / 128)
        if projection
        else Tensor((0,), y.dtype, y.scale, y.zero_point)
    )
    inner = [*(Tensor((0,), "int16", rng.uniform(2e-4, 6e-4)) for _ in range(4)), hidden]
    inputs = [
        x,
        *per_gate(lambda: _weights(rng, (cells, features), matrix, 3 / features**0.5)),
        *per_gate(lambda: _weights(rng, (cells, outputs), matrix, 2 / outputs**0.5)),
        *per_gate(lambda: _weights(rng, cells, "int16" if integer else matrix), peephole, 3),
        *per_gate(lambda: bias(cells)),
        _weights(rng, (outputs, cells), matrix) if projection else None,
        bias(outputs) if projection and rng.integers(2) else None,
        state,
        cell,
        *per_gate(lambda: _weights(rng, cells, "int16" if integer else "float32", 2), norm),
    ]
    return Op(
        *("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [y], "UnidirectionalSequenceLSTMOptions"),
        inner=inner if integer else (),
        fusedActivationFunction=int(rng.choice([TANH, TANH, 2, 3])),
        cellClip=float(rng.choice([0, 0.8, 10])),
        projClip=float(rng.choice([0, 0.4])),
        timeMajor=time_major,
        asymmetricQuantizeInputs=bool(rng.integers(2)),
    )


def svdf(rng, form, state_type="int16"):
    batches, features, units, rank, memory = (int(n) for n in rng.integers(1, [4, 20, 9, 4, 7]))
    filters, integer = units * rank, form == "int8"
    matrix = "float32" if form == "float32" else "int8"
    x, y = _data(rng, (batches, features), form, 0.02), _data(rng, (batches, units), form, 0.1)
    state = Tensor((batches, filters * memory), variable=True)
    time = _weights(rng, (filters, memory), state_type if integer else matrix, 0.3)
    bias = _weights(rng, units, "float32")
    if integer:
        state.dtype, state.scale = state_type, 0.05 if state_type == "int8" else 2e-3
        state.zero_point = int(rng.integers(-30, 30)) * (state_type == "int8")
        bias = constant(rng.integers(-3000, 3000, units), "int32", state.scale * time.scale)
    has_bias = state_type == "int8" or rng.integers(3)
    return Op(
        "SVDF",
        [x, _weights(rng, (filters, features), matrix), time, bias if has_bias else None, state],
        [y],
        "SVDFOptions",
        rank=rank,
        fusedActivationFunction=1 if integer else int(rng.integers(5)),
        asymmetricQuantizeInputs=bool(rng.integers(2)),
    )
