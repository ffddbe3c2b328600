"""Real models with state, through sessions."""

import asyncio

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import mldev
from mldev.debugging import trace
from mldev.loaders import load_graph
from support import tflite
from support.corpus import Expected

SESSIONS = 50
MOST_STEPS = 40
SILERO = "silero_vad_16k_op15.onnx"
FILES = ["okay_nabu", "trained_lstm_int8", "dtln_noise_suppression", "lyragan"]
MODELS = pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"{name}.tflite", {}) for name in FILES),
        *(
            (f"{name}.tflite", {"backend": "litert", "backend_options": {"kernels": "reference"}})
            for name in FILES
        ),
        (SILERO, {"state": {"state": "stateN"}, "backend_options": {"threads": 1}}),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("backend", "default"),
)


def stream(model_dir, name):
    expected = Expected(model_dir / "stateful" / name)
    if name == SILERO:
        expected.inputs = [[*frame, np.array(16_000)] for frame in expected.inputs]
    return expected


@MODELS
async def test_a_stream_alone(model_dir, name, options):
    expected = stream(model_dir, name)
    async with mldev.Device() as device:
        model = await device.deploy(model_dir / "stateful" / name, **options)
        with model.session() as session:
            ops = (
                mldev.Op(session, *frame, user=step) for step, frame in enumerate(expected.inputs)
            )
            async for op in device.queue_pairs[0].map(ops):
                expected.check(op.user, op.outputs)
    assert op.user == len(expected.inputs) - 1


@MODELS
async def test_streams_interleaved_with_bad_and_cancelled_ops(model_dir, name, options):
    expected = stream(model_dir, name)
    # LiteRT's reference kernels are slow.
    frames = expected.inputs[: 6 if "backend" in options else MOST_STEPS]

    async def client(model, seed):
        rng = np.random.default_rng(seed)
        with model.session() as session:
            for step, (x, *others) in enumerate(frames):
                await asyncio.sleep(rng.choice([0, 0, 1e-3]))
                if rng.random() < 0.1:
                    with pytest.raises(mldev.OpError, match="INVALID_INPUT"):
                        await session.infer(x[..., np.newaxis], *others)
                if rng.random() < 0.2:
                    call = asyncio.create_task(session.infer(x, *others))
                    await asyncio.sleep(0)  # It has been accepted, and has not yet run.
                    call.cancel()
                expected.check(step, await session.infer(x, *others))

    async with mldev.Device(engines=2) as device:
        model = await device.deploy(model_dir / "stateful" / name, **options)
        await asyncio.gather(*(client(model, seed) for seed in range(SESSIONS)))


@pytest.mark.parametrize(
    "name", [*(f"stateful/{n}" for n in FILES), "beyond/trained_lstm", "beyond/vad_streaming"]
)
def test_every_tensor_of_a_stream_equals_litert(model_dir, name):
    model = (model_dir / f"{name}.tflite").read_bytes()
    frames = tflite.random_cases(np.random.default_rng(0), load_graph(model).input_infos, 8)
    steps = tflite.reference_stream_tensors(model, frames)
    for record in trace(model, np.concatenate([x for (x,) in frames]), state="keep"):
        expected = np.concatenate([step[record.tensor_index] for step in steps])
        tflite.assert_same(record.value, expected, 1e-4, record.layer_name)


def test_the_inner_tensors_of_an_8_bit_svdf_equal_tflite_micro(model_dir):
    """The model's own output on random frames is constant, so it is cut off after each SVDF."""
    model = schema.ModelT.InitFromPackedBuf(
        (model_dir / "stateful/keyword_scrambled_8bit.tflite").read_bytes()
    )
    (graph,), rng = model.subgraphs, np.random.default_rng(0)
    frames = [[rng.integers(0, 3000, (1, 96), np.int16)] for _ in range(40)]
    layers = [at for at, one in enumerate(graph.operators) if len(one.inputs) == 5]
    assert len(layers) == 7
    for at in reversed(layers):
        graph.operators, graph.outputs = graph.operators[: at + 1], graph.operators[at].outputs
        cut = tflite.pack(model)
        ours = load_graph(cut, backend_options={"rounding": "tflm"})
        tflite.assert_streams_match(ours, cut, [frames], oracle=tflite.micro_stream)
