"""A FastAPI service of MiniLM sentence embeddings, whose concurrent requests share runs.

pip install ".[onnx,metrics]" fastapi uvicorn huggingface_hub "tokenizers>=1"
python examples/embedding_server.py    # downloads the 90 MB model once
curl 127.0.0.1:8000/embed -H 'content-type: application/json' -d '{"text": "Hello"}'
curl 127.0.0.1:8000/metrics
"""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, TypeVar

import numpy as np
import onnxruntime
import prometheus_client
import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from huggingface_hub import hf_hub_download
from pydantic import Field
from tokenizers import Tokenizer, Truncation

import mldev

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
QUERY_SECONDS, BULK_SECONDS = 5.0, 60.0
CLIENT_CLOSED_REQUEST = 499

T = TypeVar("T")
Text = Annotated[str, Field(max_length=10_000)]


class MiniLM:
    """Give it the float model. The quantized one's rows depend on each other: never batch it."""

    def __init__(self, session: onnxruntime.InferenceSession, tokenizer_path: str) -> None:
        specification = Tokenizer.from_file(tokenizer_path)
        specification.truncation = Truncation(max_length=MAX_TOKENS)
        self._session, self._tokenizer = session, specification.compile()

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, padding=None).ids

    # A run is padded to its longest text, so only texts of about one length should share it.
    @mldev.batch(
        name="minilm",
        length=len,
        buckets=range(4, MAX_TOKENS + 1, 4),
        max_total_length=512,  # A short run, since a query has to wait for the one in progress.
        queue_size=256,
    )
    def embed(self, texts: list[list[int]]) -> list[list[float]]:
        lengths = np.array([len(tokens) for tokens in texts])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate(texts)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        states = self._session.run(None, inputs)[0]
        sums = states.sum(axis=1, where=mask[..., None] == 1)
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).tolist()


def create_app(model: MiniLM) -> FastAPI:
    app = FastAPI()
    registry = prometheus_client.CollectorRegistry()
    registry.register(mldev.metrics.Collector(model.embed))

    @app.post("/embed")
    async def embed_query(request: Request, text: Annotated[Text, Body(embed=True)]) -> list[float]:
        """Someone is waiting for it, so it goes before all bulk work."""
        call = model.embed(model.tokenize(text), wait=False, priority=1, timeout=QUERY_SECONDS)
        return await while_connected(request, call)

    @app.post("/embed_many")
    async def embed_documents(
        request: Request, texts: Annotated[list[Text], Body(embed=True, max_length=1000)]
    ) -> list[list[float]]:
        tokens = await asyncio.to_thread(list, map(model.tokenize, texts))
        return await while_connected(request, model.embed.many(tokens, timeout=BULK_SECONDS))

    @app.get("/metrics")
    def metrics() -> Response:
        page = prometheus_client.generate_latest(registry)
        return Response(page, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(mldev.QueueFull)
    async def refuse(request: Request, error: mldev.QueueFull) -> Response:
        return JSONResponse({"detail": "the queue is full"}, 429, {"Retry-After": "1"})

    @app.exception_handler(mldev.OpError)
    async def apologize(request: Request, error: mldev.OpError) -> Response:
        return JSONResponse({"detail": error.code.name}, 503)

    return app


async def while_connected(request: Request, call: Awaitable[T]) -> T:
    """If the client leaves first, its call is cancelled, which frees its place in the queue."""
    answer = asyncio.ensure_future(call)
    gone = asyncio.create_task(request.receive())  # After the body, only a disconnect can come.
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise HTTPException(CLIENT_CLOSED_REQUEST, "the client has gone")
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()


if __name__ == "__main__":
    session = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    model = MiniLM(session, hf_hub_download(REPOSITORY, "tokenizer.json"))
    uvicorn.run(create_app(model), host="127.0.0.1")
