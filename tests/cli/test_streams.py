"""The commands on models with state, signatures or no batch axis."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from mldev import harness
from mldev.harness import profile
from mldev.timing import Table
from support import stateful
from support.commands import mldev
from support.tflite import (
    Op,
    Tensor,
    add_signature,
    add_subgraph,
    build,
    constant,
    describe,
    pack,
    random_values,
    reference_stream,
    reference_stream_tensors,
)

X = np.arange(12, dtype=np.float32).reshape(6, 2)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("total.tflite").write_bytes(stateful.running_total())
    wave, gain = Tensor((None,), name="wave"), Tensor((), name="gain")
    sums = Tensor((None,), name="sums")
    Path("wave.tflite").write_bytes(
        build(
            Op("CUMSUM", [wave, constant(0, "int32")], [sums], "CumsumOptions"),
            Op("MUL", [sums, gain], [Tensor((None,), name="y")], "MulOptions"),
        )
    )
    np.save("x.npy", X)


def result(line):
    outcome = mldev(f"run {line} -o y.npy")
    assert outcome.status == 0, outcome
    return np.load("y.npy").tolist()


@pytest.mark.parametrize("backend", ["native", "litert"])
def test_run_keeps_or_resets_state(backend):
    line = f"total.tflite x.npy --backend {backend} --engines 2"
    assert result(f"{line} --state keep") == (1 + X.cumsum(0)).tolist()
    assert result(f"{line} --state reset") == (1 + X).tolist()


@pytest.mark.parametrize("line", ["run {} -o y.npy", "trace {}", "compare {} x.npy"])
def test_a_model_with_state_needs_the_option(line):
    line = line.format("total.tflite x.npy")
    mldev(line).assert_refused("--state keep", "--state reset")
    mldev(f"{line} --state stream").assert_refused("--state", "INPUT=OUTPUT")
    mldev(f"{line} --state h=total").assert_refused("state: expected one of the inputs")


def test_run_feeds_an_output_back_and_gives_a_scalar_to_every_step():
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x, float[N, 2] h, float k) => (float[N, 2] y, float[N, 2] next)
        { next = Add(x, h)  y = Mul(next, k) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    np.savez("in.npz", x=X[:, None], k=np.float32(2))
    assert result("m.onnx in.npz --state h=next") == (2 * X.cumsum(0)[:, None]).tolist()


@pytest.mark.parametrize("backend", ["native", "litert"])
def test_run_gives_an_unbatched_model_whole_tensors(backend):
    line = f"wave.tflite in.npz --backend {backend}"
    np.savez("in.npz", wave=X[:, 0], gain=np.float32(2))
    assert result(line) == (2 * X[:, 0].cumsum()).tolist()
    np.savez("in.npz", wave=X.T, gain=np.float32([1, 2]))
    assert result(line) == (X.T.cumsum(1) * [[1], [2]]).tolist()
    np.savez("in.npz", wave=X[:, 0], gain=X[:, 1])
    mldev(f"run {line} -o y.npy").assert_refused("pass --batched")
    assert result(f"{line} --batched") == X.prod(1).tolist()


def test_trace_and_compare_an_unbatched_model():
    np.savez("in.npz", wave=X.T, gain=np.float32(2))
    mldev("trace wave.tflite in.npz -o t.npz")
    dump = dict(np.load("t.npz"))
    sums, _ = dump.values()
    assert sums.tolist() == X.T.cumsum(1).ravel().tolist()
    assert mldev("compare wave.tflite in.npz t.npz").status == 0
    sums[7] += 1
    np.savez("t.npz", **dump)
    assert mldev("compare wave.tflite in.npz t.npz --json").json["wrong_layers"] == ["sums"]


@pytest.mark.parametrize("dump", ["t.npz", "t.txt"])
def test_compare_tells_a_stream_from_separate_samples(dump):
    mldev(f"trace total.tflite x.npy --state reset -o {dump}")
    assert mldev(f"compare total.tflite x.npy {dump} --state reset").status == 0
    outcome = mldev(f"compare total.tflite x.npy {dump} --state keep")
    assert outcome.status == 1
    assert "First difference: step 1, layer 3 (Addition) total" in outcome.out


def test_compare_names_the_first_step_and_layer_of_a_stream():
    rng = np.random.default_rng(3)
    layer = stateful.lstm(rng, "int8")
    (y,) = layer.outputs
    model = build(layer, Op("DEQUANTIZE", [y], [Tensor(y.shape, name="real")]))
    frames = [[random_values(rng, layer.inputs[0])] for _ in range(5)]
    Path("lstm.tflite").write_bytes(model)
    np.save("frames.npy", [x for (x,) in frames])
    line = "compare lstm.tflite frames.npy dump.npz --state keep --json"

    def compared(steps):
        np.savez("dump.npz", **{str(i): np.stack([one[i] for one in steps]) for i in steps[0]})
        return mldev(line).json

    steps = reference_stream_tensors(model, frames)
    right = compared(steps)
    assert (right["passed"], right["step"], len(right["findings"])) == (True, None, 4)
    # A device that loses its state after three steps.
    wrong = compared(steps[:3] + reference_stream_tensors(model, frames[3:]))
    assert (wrong["step"], wrong["first_difference"]["guid"]) == (3, 0)
    assert wrong["findings"][-1]["verdict"] == "inherited"


def test_compare_names_a_layer_once_for_all_its_outputs():
    rng = np.random.default_rng(3)
    layer = stateful.lstm(rng, "int8")
    Path("lstm.tflite").write_bytes(build(layer))
    np.save("frames.npy", [random_values(rng, layer.inputs[0]) for _ in range(3)])
    mldev("trace lstm.tflite frames.npy --state keep -o t.npz")
    assert mldev("compare lstm.tflite frames.npy t.npz --state reset").out.count("Wrong:") == 1


def test_compare_does_not_take_mapped_state_for_the_output():
    x, last, following, y = (Tensor((1, 2), name=name) for name in ("x", "last", "next", "y"))
    ops = Op("ADD", [x, last], [following], "AddOptions"), Op("NEG", [following], [y])
    Path("m.tflite").write_bytes(build(*ops, outputs=[following, y]))
    np.savez("dump.npz", next=X.cumsum(0), result=np.zeros_like(X))
    outcome = mldev("compare m.tflite x.npy dump.npz --state last=next --json")
    assert (outcome.status, outcome.json["unchecked"]) == (1, ["result"])


def test_info_and_signatures():
    info = mldev("info total.tflite --json").json
    assert (info["stateful"], [one["size"] for one in info["state"]]) == (True, [8])
    assert "State: 1 tensor(s), 8 bytes" in mldev("info total.tflite").out
    assert "no batch axis" in mldev("info wave.tflite").out
    model = describe(Op("NEG", [Tensor((1, 2))], [Tensor((1, 2))]))
    add_subgraph(model, Op("SQUARE", [Tensor((1, 2))], [Tensor((1, 2))]))
    add_signature(model, "negate", 0, ["value"], ["negative"])
    add_signature(model, "square", 1, ["side"], ["area"])
    Path("m.tflite").write_bytes(pack(model))
    assert "Signatures: negate, square." in mldev("info m.tflite").out
    assert mldev("info m.tflite --signature square --json").json["input_info"][0]["name"] == "side"
    np.savez("in.npz", value=X, side=X + 1)
    assert result("m.tflite in.npz") == (-X).tolist()
    assert result("m.tflite in.npz --signature square") == ((X + 1) ** 2).tolist()


def test_the_conformance_test_needs_no_option():
    X[1].tofile("in.bin")
    reference_stream(stateful.running_total(), [[X[1:2]]])[0][0].tofile("ref.bin")
    line = "test --test inference_ordered --filelist total.tflite,in.bin,out.bin,ref.bin"
    assert mldev(f"{line} --repetitions 8 --queue_size 4").status == 0


@pytest.mark.parametrize(("backend", "counts"), [("native", 32), ("litert", 1)])
def test_profile_needs_no_option(backend, counts):
    table = profile("total.tflite", backend=backend, seconds=0)
    assert len(table.times) == counts


def test_profile_and_load_take_an_unbatched_model():
    np.save("wave.npy", X.T)
    np.save("gain.npy", np.float32(2))
    line = "profile wave.tflite wave.npy gain.npy --seconds 0"
    assert mldev(f"{line} -o table.json").status == 0
    assert list(Table.load("table.json").times) == [1]
    mldev(f"{line} --batches 1,2").assert_refused("unbatched")
    for source, inputs in ("total.tflite", None), ("wave.tflite", [X.T, np.array(2, "f")]):
        scenario = harness.Scenario(
            duration=0.05,
            clock="real",
            models=[harness.ModelSpec(name="m", source=source, inputs=inputs, check_outputs=True)],
            streams=[harness.Stream(name="s", model="m", arrivals=harness.Constant(rate=200))],
        )
        total = harness.run(scenario).total
        assert (total.completed, total.failed) == (10, 0)


def save_model_of_rows(body):
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x) => (float[M, 2] y) {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")


@pytest.mark.parametrize("silence", [0, 200_000])
def test_run_asks_what_axis_0_is_if_rows_affect_each_other(silence):
    save_model_of_rows("axis = Constant<value = int64 {0}>()  y = CumSum(x, axis)")
    np.save("x.npy", rows := np.pad(X, [(silence, 0), (0, 0)]))
    mldev("run m.onnx x.npy -o y.npy").assert_refused("--no-batched", "--batched")
    assert result("m.onnx x.npy --no-batched") == rows.cumsum(0).tolist()


@pytest.mark.parametrize(
    "ending",
    [
        "y = Sigmoid(sums)",
        "k = Constant<value = float {1000}>()  y = Add(sums, k)",
        "k = Constant<value = float[2] {0, 1000}>()  large = Mul(x, k)  y = Add(sums, large)",
        "k = Constant<value = float[2] {0, 1000000}>()  y = Add(sums, k)",
    ],
)
def test_no_faint_start_offset_or_larger_column_hides_that(ending):
    save_model_of_rows(f"axis = Constant<value = int64 {{0}}>()  sums = CumSum(x, axis)  {ending}")
    rows = np.random.default_rng(0).standard_normal((200, 2), np.float32)
    rows[:50] /= 1e6
    np.save("x.npy", rows)
    mldev("run m.onnx x.npy -o y.npy").assert_refused("--no-batched")


def test_the_rounding_of_dynamic_quantization_is_no_reason_to_ask():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 32] x) => (float[N, 300] y) {
            bytes, scale, zero = DynamicQuantizeLinear(x)
            rounded = DequantizeLinear(bytes, scale, zero)
            products = MatMul(rounded, weights)
            y = Relu(products)
        }""")
    random = np.random.default_rng(0)
    weights = random.standard_normal((32, 300), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, "m.onnx")
    np.save("x.npy", random.standard_normal((200, 32), np.float32))
    assert len(result("m.onnx x.npy")) == 200


def test_run_takes_rows_for_samples_if_told_to_or_if_that_changes_nothing():
    save_model_of_rows("y = ReduceMax<axes = [0]>(x)")
    mldev("run m.onnx x.npy -o y.npy").assert_refused("--no-batched")
    assert result("m.onnx x.npy --batched") == X.tolist()
    save_model_of_rows("y = Neg(x)")
    assert result("m.onnx x.npy") == (-X).tolist()
    save_model_of_rows("y = RandomNormalLike(x)")
    assert len(result("m.onnx x.npy")) == len(X)


@pytest.mark.parametrize("line", ["run {} -o y.npy", "trace {}", "compare {} x.npy"])
def test_each_command_asks_about_a_tflite_files_rows(line):
    rows, sums = Tensor((None, 2), name="rows"), Tensor((None, 2), name="sums")
    model = build(Op("CUMSUM", [rows, constant(0, "int32")], [sums], "CumsumOptions"))
    Path("sums.tflite").write_bytes(model)
    mldev(line.format("sums.tflite x.npy")).assert_refused("--no-batched", "--batched")
