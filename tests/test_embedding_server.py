"""The example server against a slow and failing device, on the virtual clock and with no model."""

import asyncio
import contextlib
from collections import Counter

import httpx
import numpy as np
import pytest

import mldev
from mldev.faults import Fail, Hang
from mldev.timing import Linear
from support.minilm import embedding_server
from support.prometheus import samples_of

pytestmark = pytest.mark.mldev_virtual
RUN_SECONDS = 0.1


class Session:
    """In place of onnxruntime's: a token's state is (its id, 1), even that of padding."""

    def __init__(self):
        self.shapes = []

    def run(self, names, inputs):
        ids = inputs["input_ids"]
        self.shapes.append(ids.shape)
        return [np.stack([ids, np.ones_like(ids)], axis=-1).astype(np.float32)]


class Bytes(embedding_server()["MiniLM"]):
    def __init__(self):
        self._session = Session()

    def tokenize(self, text):
        return list(text.encode())


def vector_of(text):
    sums = np.array([sum(text.encode()), len(text)])
    return pytest.approx(sums / np.linalg.norm(sums))


@pytest.fixture
def model():
    return Bytes()


@contextlib.asynccontextmanager
async def serve(model, **options):
    transport = httpx.ASGITransport(embedding_server()["create_app"](model))
    async with (
        mldev.Device(timing=Linear(RUN_SECONDS), **options) as device,
        model.embed.on(device),
        httpx.AsyncClient(transport=transport, base_url="http://test") as client,
    ):
        yield client


def query(client, *texts):
    return asyncio.gather(*(client.post("/embed", json={"text": text}) for text in texts))


async def metrics(client):
    return samples_of((await client.get("/metrics")).raise_for_status().text)


def now():
    return asyncio.get_running_loop().time()


async def test_short_texts_are_not_padded_to_long_ones(model):
    texts = ["a", "b" * 100, "cde", "f" * 99]
    async with serve(model) as client:
        response = await client.post("/embed_many", json={"texts": texts})
        assert (await client.post("/embed_many", json={"texts": []})).json() == []
    assert response.json() == list(map(vector_of, texts))
    assert model._session.shapes == [(2, 3), (2, 100)]


async def test_a_query_waits_for_one_run_of_bulk_work_at_most(model):
    async with serve(model) as client:
        bulk = asyncio.create_task(client.post("/embed_many", json={"texts": ["x" * 200] * 200}))
        await asyncio.sleep(1.05)
        (response,) = await query(client, "now")
        assert response.json() == vector_of("now")
        assert now() <= 1.05 + 2 * RUN_SECONDS
        assert (await metrics(client))["mldev_queued_ops", "minilm"] > 100
        assert len((await bulk).json()) == 200


async def test_a_flood_is_answered_in_time_or_refused(model):
    async with serve(model, queue_size=150) as client:
        responses = await query(client, *["x" * 200] * 200)  # Two of them fill a run.
        assert now() <= embedding_server()["QUERY_SECONDS"]
        codes = Counter(response.status_code for response in responses)
        assert (codes[429], codes[200] + codes[503]) == (50, 150)
        assert codes[200] >= 96
        assert (await metrics(client))["mldev_failed_ops_total", "minilm", "TIMEOUT"] == codes[503]


@pytest.mark.mldev_virtual(seeds=3)
async def test_a_fault_costs_only_its_own_request(model, mldev_seed):
    texts = [f"text {n}" for n in range(60)]
    async with serve(model, faults=[Fail(probability=0.2)], seed=mldev_seed) as client:
        responses = await query(client, *texts)
        failures = (await metrics(client))["mldev_failed_ops_total", "minilm", "DEVICE_FAULT"]
    assert 0 < failures == sum(response.status_code == 503 for response in responses)
    for text, response in zip(texts, responses, strict=True):
        expected = vector_of(text) if response.is_success else {"detail": "DEVICE_FAULT"}
        assert response.json() == expected


async def test_a_hung_engine_costs_one_timeout(model):
    async with serve(model, engines=2, faults=[Hang(times=1)]) as client:
        (hung,) = await query(client, "first")
        assert (hung.json(), now()) == ({"detail": "TIMEOUT"}, embedding_server()["QUERY_SECONDS"])
        (served,) = await query(client, "second")
        assert served.json() == vector_of("second")
