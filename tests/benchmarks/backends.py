"""`qp.map` over LiteRT and onnxruntime, against a bare loop over the same runtime.

Both sides set each input, run, and keep each output, with the runtime on one thread.
"""

import asyncio
import time

import numpy as np
import onnx.parser
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download

import mldev
from support.corpus import acceptable_to_litert, model_paths
from support.minilm import REPOSITORY
from support.tflite import random_values

LITERT_MODELS = {
    *("kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "unet_int8"),
    *("face_detection_front", "mobilenet_v2_1.0_224_quant"),
}
ROUNDS = 7
ROUND_SECONDS = 0.3


def litert_loop(model):
    interpreter = Interpreter(model_content=model, num_threads=1)
    interpreter.allocate_tensors()
    inputs = [detail["index"] for detail in interpreter.get_input_details()]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run(arrays):
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def onnx_loop(model):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, settings)
    names = [node.name for node in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def perceptron(width):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, {width}] x) => (float[N, {width}] y)
        {{ a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  d = Relu(c)  y = MatMul(d, w) }}"""
    )
    weights = np.random.default_rng(0).normal(0, width**-0.5, (width, width)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model.SerializeToString()


async def compare(label, source, bare, inputs=None, **options):
    async with mldev.Device() as device:
        model = await device.deploy(source, backend_options={"threads": 1}, **options)
        rng = np.random.default_rng(0)
        inputs = inputs or [random_values(rng, info) for info in model.info.input_info]
        count, bare_times, map_times = 8, [], []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            expected = [bare(inputs) for _ in range(count)]
            middle = time.perf_counter()
            ops = (mldev.Op(model, *inputs) for _ in range(count))
            actual = [op.outputs async for op in device.queue_pairs[0].map(ops)]
            map_times.append((time.perf_counter() - middle) / count)
            bare_times.append((middle - start) / count)
            for ours, theirs in zip(actual[-1], expected[-1], strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)
            count = max(8, int(ROUND_SECONDS / min(bare_times)))
    theirs, ours = min(bare_times), min(map_times)
    print(f"{label:<44}{theirs * 1e6:>10.0f}{ours * 1e6:>10.0f}{theirs / ours:>9.2f}x")


async def compare_all():
    print(f"{'model':<44}{'bare us':>10}{'mldev us':>10}{'speed':>10}")
    for path in model_paths("core", "wide"):
        if path.stem in LITERT_MODELS:
            model = acceptable_to_litert(path)
            await compare(f"litert {path.stem}", model, litert_loop(model), backend="litert")
    onnx_models = {f"perceptron {width}": (perceptron(width), None) for width in (768, 1024)}
    ids = np.arange(1000, 1016, dtype=np.int64)[np.newaxis]
    minilm = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    onnx_models["MiniLM, 16 tokens"] = minilm, [ids, np.ones_like(ids), np.zeros_like(ids)]
    for name, (model, inputs) in onnx_models.items():
        bare = onnx_loop(model)
        await compare(f"onnxruntime {name}", model, bare, inputs)
        await compare(f"onnxruntime {name}, merged", model, bare, inputs, merge=True)


def main():
    asyncio.run(compare_all())


if __name__ == "__main__":
    main()
