"""Serves the transformers engine through the part of vLLM's HTTP protocol that a trainer uses."""

import asyncio
import hmac
import logging
import time
import uuid
from itertools import chain
from typing import Annotated, Any, Literal, Self

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, PositiveInt, model_validator
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from draftline.drafter.excerpt import Excerpt
from draftline.extraction.transformers_engine import Engine
from draftline.hidden_states.client import GENERATED_TOKENS
from draftline.jobs.job import Job
from draftline.system import node
from draftline.target.serving import Sampling


class CompletionRequest(BaseModel, allow_inf_nan=False):
    prompt: Annotated[list[Annotated[int, Field(ge=0, strict=True)]], Field(min_length=1)]
    max_tokens: PositiveInt = 16
    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: int = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    stream: Literal[False] = False
    kv_transfer_params: Excerpt | None = None

    @model_validator(mode="after")
    def _excerpt_lies_in_the_prompt(self) -> Self:
        if excerpt := self.kv_transfer_params:
            edges = [0, *chain.from_iterable(excerpt.spans), len(self.prompt)]
            if not excerpt.tokens or edges != sorted(edges):
                raise ValueError("the spans in kv_transfer_params should lie in the prompt, in ascending order")
            if not all(0 < branch <= len(self.prompt) for branch in excerpt.branches):
                raise ValueError("the branches in kv_transfer_params should lie in the prompt")
        return self


def serve_transformers(job: Job) -> None:
    app = create_app(Engine(job))
    uvicorn.run(app, host=job.server.host, port=job.server.port, access_log=False, timeout_graceful_shutdown=1)


def create_app(engine: Engine) -> FastAPI:
    target, max_tokens = engine.job.target, engine.job.data.max_tokens
    app = FastAPI(openapi_url=None)
    app.add_middleware(RequestGuard, key=node.api_key(), max_bytes=32 * max_tokens + 2**16)

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own reply repeats the input, and so fails for what JSON can't hold, such as NaN."""
        problems = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in error.errors()]
        return JSONResponse({"detail": problems}, 422)

    @app.get("/health")
    async def health() -> None:
        return None

    @app.get("/metrics")
    async def metrics() -> PlainTextResponse:
        return PlainTextResponse(f"# TYPE {GENERATED_TOKENS} counter\n{GENERATED_TOKENS} {engine.generated_tokens}\n")

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": target.name, "object": "model", "owned_by": "draftline", "max_model_len": max_tokens + 1}
        return {"object": "list", "data": [model]}

    @app.post("/v1/completions")
    async def completions(request: CompletionRequest) -> dict[str, Any]:
        prompt = request.prompt
        if len(prompt) + request.max_tokens - 1 > max_tokens:
            raise HTTPException(
                400, f"{len(prompt)} + {request.max_tokens} tokens is more than data.max_tokens ({max_tokens}) allows."
            )
        if max(prompt) >= target.vocab_size:
            raise HTTPException(400, f"Token {max(prompt)} is outside the vocabulary of {target.vocab_size}.")
        if engine.waiting >= (limit := engine.job.server.max_queue):
            raise HTTPException(429, f"{limit} requests are waiting, which is server.max_queue.", {"Retry-After": "1"})
        sampling = Sampling(**request.model_dump(include={*Sampling._fields})).at(request.temperature)
        try:
            reply = engine.submit(prompt, request.max_tokens, sampling, request.kv_transfer_params)
            completion = await asyncio.wrap_future(reply)
        except Exception as error:
            logging.getLogger("uvicorn.error").exception("A request failed")
            raise HTTPException(500, f"{type(error).__name__}: {error}") from error
        choice = {
            "index": 0,
            "text": engine.model.tokenizer.decode(completion.token_ids, skip_special_tokens=True),
            "finish_reason": "stop" if completion.token_ids[-1] in engine.model.stop_tokens else "length",
            "prompt_token_ids": prompt,
            "token_ids": completion.token_ids,
        }
        return {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": target.name,
            "choices": [choice],
            "kv_transfer_params": {"hidden_states_path": str(completion.states_path)}
            if completion.states_path
            else None,
        }

    return app


class RequestGuard:
    def __init__(self, app: ASGIApp, key: str | None, max_bytes: int) -> None:
        self.app, self.key, self.max_bytes = app, key, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and scope["path"] != "/health"  # vLLM also leaves /health open.
        if is_guarded and (refusal := self._refusal(Headers(scope=scope))):
            status_code, detail = refusal
            await JSONResponse({"detail": detail}, status_code)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, headers: Headers) -> tuple[int, str] | None:
        if self.key and not hmac.compare_digest(
            headers.get("authorization", "").encode(), f"Bearer {self.key}".encode()
        ):
            return 401, "This server needs its VLLM_API_KEY, as a bearer token."
        if "transfer-encoding" in headers:
            return 411, "Send a Content-Length."
        if (size := int(headers.get("content-length", 0))) > self.max_bytes:
            return 413, f"The request has {size:,} bytes, and data.max_tokens allows {self.max_bytes:,}."
        return None
