"""Many streams through one model, against a loop over an interpreter for each.

Both sides are charged their CPU time, of all threads, and LiteRT runs its quicker set of kernels.
"""

import asyncio
import time
import tracemalloc

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import mldev
from mldev.loaders import load_graph
from support.corpus import model_paths
from support.tflite import random_values

SESSIONS = 256
ROUNDS = 7
ROUND_SECONDS = 0.2
BEYOND_LITERT = {"keyword_scrambled_8bit", "person_detect_vela"}
LITERT_KERNELS = OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def litert_loop(path, kernels):
    content = path.read_bytes()
    interpreters = [
        Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=kernels)
        for _ in range(SESSIONS)
    ]
    for interpreter in interpreters:
        interpreter.allocate_tensors()
    source = interpreters[0].get_input_details()[0]["index"]
    result = interpreters[0].get_output_details()[0]["index"]

    async def step(frames):
        outputs = []
        for interpreter, frame in zip(interpreters, frames, strict=True):
            interpreter.set_tensor(source, frame)
            interpreter.invoke()
            outputs.append(interpreter.get_tensor(result))
        return outputs

    return step


def burst_loop(queue_pair, sessions):
    async def step(frames):
        await queue_pair.enqueue_burst(list(map(mldev.Op, sessions, frames)))
        ops = await queue_pair.dequeue_burst(SESSIONS, min_ops=SESSIONS)
        return [op.outputs[0] for op in ops]

    return step


async def seconds_a_frame(step, frames):
    began, steps = time.process_time(), 0
    while (spent := time.process_time() - began) < ROUND_SECONDS:
        await step(frames)
        steps += 1
    return spent / steps / SESSIONS


async def compare(path):
    graph, rng = load_graph(path), np.random.default_rng(0)
    frames = [random_values(rng, graph.input_infos[0]) for _ in range(SESSIONS)]
    state = sum(graph.network.tensors[index].size for index in graph.network.inputs[1:])
    async with mldev.Device(queue_size=SESSIONS) as device:
        model, queue_pair = await device.deploy(graph, max_batches=SESSIONS), device.queue_pairs[0]
        ours = burst_loop(queue_pair, [model.session() for _ in frames])
        loops = [ours, *(litert_loop(path, kernels) for kernels in LITERT_KERNELS)]
        rounds = [[await seconds_a_frame(loop, frames) for loop in loops] for _ in range(ROUNDS)]

        tracemalloc.start()
        others = burst_loop(queue_pair, [model.session() for _ in frames])
        await others(frames)
        held = tracemalloc.get_traced_memory()[0] // SESSIONS
        tracemalloc.stop()
    mine, *theirs = np.min(rounds, axis=0) * 1e6
    speed = min(theirs) / mine
    print(f"{path.stem:<26}{min(theirs):>10.1f}{mine:>10.1f}{speed:>9.2f}x{state:>10,}{held:>12,}")


def main():
    print(f"{SESSIONS} sessions, microseconds a frame")
    print(f"{'model':<26}{'LiteRT':>10}{'mldev':>10}{'speed':>10}{'state B':>10}{'session B':>12}")
    for path in model_paths("stateful", "beyond"):
        if path.stem not in BEYOND_LITERT:
            asyncio.run(compare(path))


if __name__ == "__main__":
    main()
