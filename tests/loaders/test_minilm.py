"""A real ONNX model, through `infer` and behind the FastAPI example."""

import asyncio
import contextlib
import socket

import httpx
import numpy as np
import onnxruntime
import pytest
import uvicorn
from tokenizers import Tokenizer

import mldev
from mldev.faults import Delay
from support.minilm import embedding_server, minilm_file
from support.prometheus import samples_of

TEXTS = [f"Sentence {i} is {'very ' * (20 * (i % 2) + i % 3)}short." for i in range(16)]


def feed(ids):
    ids = np.array([ids], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


async def test_the_quantized_model_does_not_depend_on_its_company():
    path = minilm_file("onnx/model_quantized.onnx")
    feeds = [feed(ids) for ids in np.random.default_rng(0).integers(1000, 20000, (8, 12))]
    session = onnxruntime.InferenceSession(path)
    async with mldev.Device(engines=2) as device:
        model = await device.deploy(path)
        assert [info.shape for info in model.info.input_info] == [(1, None)] * 3
        together = await asyncio.gather(*map(model.infer, feeds))
    for inputs, (output,) in zip(feeds, together, strict=True):
        np.testing.assert_array_equal(output, session.run(None, inputs)[0])


@pytest.fixture(scope="module")
def embeddings():
    """Of each text alone and unpadded, straight from onnxruntime."""
    session = onnxruntime.InferenceSession(minilm_file("onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(minilm_file("tokenizer.json")).compile()
    means = [
        session.run(None, feed(tokenizer.encode(text, padding=None).ids))[0][0].mean(axis=0)
        for text in TEXTS
    ]
    return [mean / np.linalg.norm(mean) for mean in means]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def minilm():
    session = onnxruntime.InferenceSession(minilm_file("onnx/model.onnx"))
    return embedding_server()["MiniLM"](session, minilm_file("tokenizer.json"))


@contextlib.asynccontextmanager
async def serve(minilm):
    app = embedding_server()["create_app"](minilm)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started)
            async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
                yield client, server
        finally:
            server.should_exit = True
            await serving


def embed(client, text):
    return asyncio.create_task(client.post("/embed", json={"text": text}))


def check(response, expected):
    np.testing.assert_allclose(response.raise_for_status().json(), expected, atol=1e-5)


async def test_texts_of_unequal_lengths_share_runs_and_keep_their_values(minilm, embeddings):
    async with serve(minilm) as (client, _):
        check(await client.post("/embed_many", json={"texts": TEXTS}), embeddings)
        samples = samples_of((await client.get("/metrics")).text)
        responses = await asyncio.gather(*(embed(client, text) for text in TEXTS))
        assert len((await embed(client, "word " * 2000)).json()) == 384
        assert (await embed(client, "word " * 2001)).status_code == 422
    for response, expected in zip(responses, embeddings, strict=True):
        check(response, expected)
    assert samples["mldev_succeeded_ops_total", "minilm"] == len(TEXTS)
    assert 2 <= samples["mldev_batch_size_count", "minilm"] <= 4


async def test_overload_disconnect_and_drain(minilm, embeddings):
    async with (
        mldev.Device(queue_size=3, faults=[Delay(2, times=1)]) as device,
        minilm.embed.on(device),
        serve(minilm) as (client, server),
    ):
        requests = []
        for text in TEXTS[:3]:
            requests.append(embed(client, text))
            await until(lambda: device.stats().enqueued_count == len(requests))
        assert (await embed(client, TEXTS[3])).status_code == 429

        requests[1].cancel()
        await until(lambda: device.stats().dequeue_err_count == 1)
        requests[1] = embed(client, TEXTS[1])
        await until(lambda: device.stats().enqueued_count == 4)

        server.should_exit = True
        for response, expected in zip(await asyncio.gather(*requests), embeddings, strict=False):
            check(response, expected)
