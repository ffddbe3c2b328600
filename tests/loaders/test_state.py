"""Files that keep state, against LiteRT and TFLite Micro. The device's part is tested elsewhere."""

import itertools

import cloudpickle
import numpy as np
import pytest

from mldev.errors import ModelError, OpError
from mldev.loaders import interpreters, load_graph
from support import stateful
from support.tflite import (
    Op,
    Tensor,
    add_signature,
    add_subgraph,
    assert_same,
    assert_streams_match,
    build,
    constant,
    describe,
    micro_stream,
    pack,
    random_cases,
    reference_stream,
)

FORMS = ["float32", "hybrid", "int8"]
# In a hybrid layer, a rounding error can move an 8-bit input by a whole step.
TOLERANCES = {"float32": 1e-4, "hybrid": 2e-2, "int8": 0}
ONES = np.ones((1, 2), np.float32)


def check(rng, op, **settings):
    model, streams = build(op), [random_cases(rng, op.inputs[:1], 4) for _ in range(3)]
    assert_streams_match(load_graph(model), model, streams, **settings)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("variant", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_lstm_with_any_of_cifg_peepholes_layer_norm_and_projection(form, variant):
    rng = np.random.default_rng(variant)
    check(rng, stateful.lstm(rng, form, *variant), tolerance=TOLERANCES[form])


def test_integer_sums_beyond_float32_are_exact():
    rng = np.random.default_rng(0)
    check(rng, stateful.lstm(rng, "int8", features=2500))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(6))
def test_svdf(form, seed):
    rng = np.random.default_rng(seed)
    check(rng, stateful.svdf(rng, form), tolerance=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_svdf_with_8_bit_state_follows_tflite_micro(seed):
    rng = np.random.default_rng(seed)
    op = stateful.svdf(rng, "int8", "int8")
    check(rng, op, oracle=micro_stream)
    with pytest.raises(ModelError, match=r'crashes.*backend="native"'):
        load_graph(build(op), "litert")


def test_two_layers_that_share_a_variable_tensor_take_turns():
    rng = np.random.default_rng(0)
    first = stateful.svdf(rng, "float32")
    second = Op(
        "SVDF", first.inputs, [Tensor(first.outputs[0].shape)], first.options, **first.fields
    )
    model = build(first, second)
    assert_streams_match(load_graph(model), model, [random_cases(rng, first.inputs[:1], 4)] * 2)


def handle(name):
    tensor = Tensor((), "resource")
    return tensor, Op("VAR_HANDLE", [], [tensor], "VarHandleOptions", sharedName=name)


def with_initializer(main, outputs, **values):
    model = describe(
        Op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1), *main, outputs=outputs
    )
    ops = []
    for name, value in values.items():
        (variable, opening), negated = handle(name), Tensor(np.shape(value))
        ops += [opening, Op("NEG", [constant(np.negative(value), "float32")], [negated])]
        ops += [Op("ASSIGN_VARIABLE", [variable, negated], [])]
    add_subgraph(model, *ops)
    return model


def test_variables_that_are_swapped_read_again_only_read_and_only_assigned():
    (a, open_a), (b, open_b), (c, open_c), (d, open_d) = map(handle, "abcd")
    x, old_a, old_b, new_b, gain, y, last = (Tensor((1, 2)) for _ in range(7))
    main = [
        *(open_a, open_b, open_c, open_d),
        Op("READ_VARIABLE", [a], [old_a]),
        Op("READ_VARIABLE", [b], [old_b]),
        Op("ASSIGN_VARIABLE", [b, old_a], []),
        Op("READ_VARIABLE", [b], [new_b]),
        Op("READ_VARIABLE", [c], [gain]),
        Op("ASSIGN_VARIABLE", [a, x], []),
        Op("MUL", [new_b, gain], [y], "MulOptions"),
        Op("ASSIGN_VARIABLE", [d, y], []),
        Op("READ_VARIABLE", [d], [last]),
    ]
    model = pack(with_initializer(main, [last, old_b], a=ONES, b=2 * ONES, c=3 * ONES))
    rng = np.random.default_rng(0)
    assert_streams_match(load_graph(model), model, [random_cases(rng, [x], 4) for _ in range(3)])


@pytest.mark.parametrize(
    ("values", "assigned", "message"),
    [
        ({"other": ONES}, (1, 2), "read before it has a value"),
        ({"a": ONES}, (1, 3), "changes from"),
    ],
)
def test_variables_that_cannot_be_followed(values, assigned, message):
    (a, open_a), old = handle("a"), Tensor((1, 2))
    main = [
        open_a,
        Op("READ_VARIABLE", [a], [old]),
        Op("ASSIGN_VARIABLE", [a, Tensor(assigned)], []),
    ]
    with pytest.raises(ModelError, match=message):
        load_graph(pack(with_initializer(main, [old], **values)))


def test_an_initializer_that_calls_itself():
    model = with_initializer([Op("NEG", [Tensor((1, 2))], [Tensor((1, 2))])], None, a=ONES)
    model.subgraphs[1].operators.append(model.subgraphs[0].operators[0])
    with pytest.raises(ModelError, match="a second initializer"):
        load_graph(pack(model))


@pytest.mark.parametrize("backend", ["native", "litert"])
@pytest.mark.parametrize("kind", ["resource", "tensor"])
@pytest.mark.parametrize("batched", [True, False])
def test_each_backend_keeps_and_resets_state(backend, kind, batched):
    rng = np.random.default_rng(1)
    layer = stateful.lstm(rng, "float32")
    model = stateful.running_total() if kind == "resource" else build(layer)
    graph = cloudpickle.loads(cloudpickle.dumps(load_graph(model, backend, batched=batched)))
    fresh = load_graph(model, backend, state="reset", batched=batched)
    assert (graph.state.revocable, graph.batched) == (backend == "native", batched)
    assert (fresh.state, len(graph.input_infos), len(graph.output_infos)) == (None, 1, 1)
    frames, states = random_cases(rng, graph.input_infos), [None]
    for frame, (expected,) in zip(frames, reference_stream(model, frames), strict=True):
        (actual,), states = graph.state.step(frame, 1, states)
        assert_same(actual, expected)
        assert_same(fresh.run(frame, 1)[0], reference_stream(model, [frame])[0][0])


@pytest.mark.parametrize("backend", ["native", "litert"])
def test_each_group_of_a_step_is_a_stream(backend):
    graph, x = load_graph(stateful.running_total(), backend), np.float32([[1, 2], [3, 4]])
    _, states = graph.state.step([x], 2, [None])
    assert_same(graph.state.step([x], 2, states)[0][0], 1 + 2 * x)


@pytest.mark.parametrize("backend", ["native", "litert"])
def test_a_mapping_beside_the_files_own_state(backend):
    (a, open_a), names = handle("a"), ["x", "last", "old", "total", "next", "y"]
    x, last, old, total, following, y = (Tensor((1, 2), name=name) for name in names)
    main = [
        *(open_a, Op("READ_VARIABLE", [a], [old]), Op("ADD", [x, old], [total], "AddOptions")),
        *(Op("ASSIGN_VARIABLE", [a, total], []), Op("NEG", [total], [following])),
        Op("MUL", [total, last], [y], "MulOptions"),
    ]
    model = pack(with_initializer(main, [following, y], a=ONES))
    graph, states, results = load_graph(model, backend, state={"last": "next"}), [None], []
    for _ in range(3):
        (result,), states = graph.state.step([ONES], 1, states)
        results.append(result[0, 0])
    assert (results, graph.state.revocable) == ([0, -6, -12], backend == "native")


def sum_over_time():
    """Its free axis 0 is time. For inputs above 0, it gives the sum of all rows so far."""
    (a, open_a), (x, sums, y) = handle("a"), (Tensor((None, 2)) for _ in range(3))
    old, new = Tensor((1, 2)), Tensor((1, 2))
    main = [
        *(open_a, Op("READ_VARIABLE", [a], [old])),
        Op("CUMSUM", [x, constant(0, "int32")], [sums], "CumsumOptions"),
        Op("ADD", [sums, old], [y], "AddOptions"),
        Op("REDUCE_MAX", [y, constant([0], "int32")], [new], "ReducerOptions", keepDims=True),
        Op("ASSIGN_VARIABLE", [a, new], []),
    ]
    return pack(with_initializer(main, [y], a=0 * ONES))


def in_pieces(graph, x, cuts, axis):
    """The result of one stream, of which each step is one op."""
    states, results = [None], []
    for piece in np.split(x, cuts, axis):
        (result,), states = graph.state.step([piece], len(piece) if graph.batched else 1, states)
        results.append(result)
    return np.concatenate(results, axis)


@pytest.mark.parametrize("backend", ["native", "litert"])
def test_rows_that_share_a_state_go_in_one_call(backend):
    graph, x = load_graph(sum_over_time(), backend), np.arange(12, dtype="f").reshape(6, 2)
    assert not graph.independent_rows
    for rows in x, x[:2], x:
        assert_same(graph.run([rows], len(rows))[0], rows.cumsum(0))
    assert_same(in_pieces(graph, x, 2, 0), x.cumsum(0))
    assert_same(in_pieces(load_graph(graph, batched=False), x, [1, 4], 0), x.cumsum(0))


def test_merged_steps_of_several_rows_keep_their_own_states():
    graph, x = load_graph(sum_over_time()), np.arange(12, dtype="f").reshape(2, 3, 2)
    _, states = graph.state.step([x.reshape(6, 2)], 6, [None, None])
    (sums,), _ = graph.state.step([x.reshape(6, 2)], 6, states)
    assert_same(sums.reshape(x.shape), x.cumsum(1) + x.sum(1, keepdims=True))


def lstm_of_any_length():
    """The layer, an input of 5 time steps, and their axis."""
    rng = np.random.default_rng(1)
    layer = stateful.lstm(rng, "float32")
    axis, x = int(not layer.fields["timeMajor"]), layer.inputs[0]
    values = rng.normal(size=[5 if at == axis else n for at, n in enumerate(x.shape)]).astype("f")
    for tensor in x, *layer.outputs:
        tensor.shape = [None if at == axis else n for at, n in enumerate(tensor.shape)]
    return layer, values, axis


@pytest.mark.parametrize("backend", ["native", "litert"])
def test_a_stream_outlasts_a_change_of_length(backend):
    layer, x, axis = lstm_of_any_length()
    graph = load_graph(build(layer), backend, batched=False)
    ((expected,),) = reference_stream(build(layer), [[x]])
    assert_same(in_pieces(graph, x, [2], axis), expected, 1e-4)


def test_litert_says_when_a_signature_would_lose_its_state():
    layer, x, axis = lstm_of_any_length()
    model = describe(Op("NEG", [Tensor((1, 2))], [Tensor((1, 2))]))
    add_subgraph(model, layer)
    add_signature(model, "listen", 1, ["x"], ["y"])
    native, litert = (
        load_graph(pack(model), backend, batched=False, signature="listen")
        for backend in ("native", "litert")
    )
    assert_same(in_pieces(litert, x, 5, axis), in_pieces(native, x, [2], axis), 1e-4)
    with pytest.raises(OpError, match="would clear this signature's state"):
        in_pieces(litert, x, [2], axis)


@pytest.mark.parametrize("kernels", ["xnnpack", "optimized", "reference"])
def test_litert_starts_afresh_with_no_new_interpreter(kernels, monkeypatch):
    graph = load_graph(stateful.running_total(), "litert", {"kernels": kernels}, state="reset")
    graph.run([ONES], 1)
    monkeypatch.delattr(interpreters.Interpreters, "new")
    assert graph.run([np.ones((3, 2), "f")], 3)[0].tolist() == [[2, 2]] * 3


def test_litert_never_goes_on_with_old_params():
    old, new = (load_graph(stateful.running_total(start=n), "litert") for n in (1, 2))
    _, states = old.state.step([ONES], 1, [None])
    with pytest.raises(OpError, match=r"new params; session\.reset\(\)"):
        old.with_params(new.params()).state.step([ONES], 1, states)


def test_new_params_keep_the_state():
    model, other = (stateful.lstm(np.random.default_rng(0), "float32") for _ in range(2))
    other.inputs[2].data = -other.inputs[2].data
    graph = load_graph(build(model)).with_params(load_graph(build(other)).params())
    frames = random_cases(np.random.default_rng(0), graph.input_infos)
    assert_streams_match(graph, build(other), [frames], tolerance=1e-4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda op: op.inputs.__setitem__(5, None), "parts: expected"),
        (lambda op: op.intermediates.clear(), "needs 5 intermediates"),
        (lambda op: setattr(op.inputs[19], "scale", 0.001), "cell state: expected a scale"),
        (lambda op: setattr(op.inputs[18], "variable", False), "in variable tensors"),
        (lambda op: setattr(op.inputs[2], "data", None), "constant weights"),
        (lambda op: op.fields.update(diagonalRecurrentTensors=True), "diagonal"),
    ],
)
def test_an_lstm_that_cannot_run_is_refused_by_name(damage, message):
    damage(op := stateful.lstm(np.random.default_rng(0), "int8"))
    with pytest.raises(ModelError, match=f"UNIDIRECTIONAL_SEQUENCE_LSTM .*{message}"):
        load_graph(build(op))
