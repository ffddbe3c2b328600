"""A FastAPI service of MiniLM sentence embeddings, whose concurrent requests share runs.

pip install ".[onnx]" fastapi uvicorn huggingface_hub "tokenizers>=1"
python examples/embedding_server.py    # downloads the 90 MB model once
curl 127.0.0.1:8000/embed -H 'content-type: application/json' -d '{"text": "Hello"}'
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

import anyio
import numpy as np
import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import mldev

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
# Only ops of one shape merge, so each text is padded to the first of these that holds it.
LENGTHS = (16, 32, 64, 128, 256)
MAX_CHARACTERS = 10_000
CLIENT_CLOSED_REQUEST = 499


def create_app(model_path: str, tokenizer_path: str, **device_options: Any) -> FastAPI:
    specification = Tokenizer.from_file(tokenizer_path)
    specification.truncation = Truncation(max_length=LENGTHS[-1])
    tokenizer = specification.compile()

    def tokenize(text: str) -> dict[str, np.ndarray]:
        needed = len(tokenizer.encode(text, padding=None))
        length = next(length for length in LENGTHS if length >= needed)
        tokens = tokenizer.encode(text, padding=Padding(length=length))
        return {
            "input_ids": np.array([tokens.ids], np.int64),
            "attention_mask": np.array([tokens.attention_mask], np.int64),
            "token_type_ids": np.array([tokens.type_ids], np.int64),
        }

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Leaving the block finishes the ops that were accepted.
        async with mldev.Device(**{"queue_size": 256, **device_options}) as device:
            app.state.device = device
            # The float model's rows are independent. The quantized one's are not: never merge it.
            app.state.model = await device.deploy(model_path, name="minilm", merge=True)
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/embed")
    async def embed(
        request: Request, text: Annotated[str, Body(embed=True, max_length=MAX_CHARACTERS)]
    ) -> list[float]:
        inputs = tokenize(text)
        try:
            outputs = await infer_while_connected(request, app.state.model, inputs)
        except mldev.QueueFull:
            raise HTTPException(429, "the queue is full", {"Retry-After": "1"}) from None
        except mldev.OpError as error:
            raise HTTPException(503, error.code.name) from error
        if outputs is None:
            raise HTTPException(CLIENT_CLOSED_REQUEST, "the client has gone")
        mean = outputs[0][0, inputs["attention_mask"][0] == 1].mean(axis=0)
        return (mean / np.linalg.norm(mean)).tolist()

    @app.get("/stats")
    async def stats() -> dict[str, int]:
        return app.state.device.xstats(app.state.model)

    return app


async def infer_while_connected(
    request: Request, model: mldev.Model, inputs: dict[str, np.ndarray]
) -> tuple[np.ndarray, ...] | None:
    """None if the client leaves first. Its op is then withdrawn, which frees its place."""

    async def cancel_on_disconnect() -> None:
        await request.receive()  # The body has been read, so only a disconnect can follow.
        tasks.cancel_scope.cancel()

    outputs, failure = None, None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_on_disconnect)
        try:
            outputs = await model.infer(inputs, wait=False)
        except mldev.MLDevError as error:  # Raised below, or the group would wrap it.
            failure = error
        tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure
    return outputs


if __name__ == "__main__":
    files = [hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json")]
    uvicorn.run(create_app(*files), host="127.0.0.1")
