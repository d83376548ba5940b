"""The routes. A `Fitted` is immutable, so swapping one in needs no lock."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from fastapi import FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field

import foerster_async as fa
from examples.service import feeds
from examples.service.model import make_series
from examples.service.retraining import Retraining

DRAWS, MOST_DRAWS = 1000, 10_000
SECONDS = 5
"""The most that one request may spend on its correction."""


class Question(BaseModel, extra="forbid"):
    observed: dict[str, Any]
    draws: int = Field(DRAWS, ge=1, le=MOST_DRAWS)
    seed: int | None = None
    exact: bool = True
    with_draws: bool = False


class Order(BaseModel, extra="forbid"):
    updates: int | None = Field(None, ge=1, le=10**8)
    seed: int = Field(0, ge=0, lt=2**63)


@dataclass(frozen=True)
class Served:
    fitted: fa.Fitted
    generation: int


def create_app(make_task, artifact: Path, updates: int | None = None) -> FastAPI:
    """Serve `artifact`, which is first trained, for `updates`, if it does not exist."""

    async def train(updates, seed=0, on_progress=None):
        budget = fa.Budget(updates=updates)
        fitted = await fa.train(app.state.task, budget=budget, seed=seed, on_progress=on_progress)
        await fa.prepare(fitted, draws=DRAWS)  # it also refuses a model whose training failed
        return fitted

    @contextlib.asynccontextmanager
    async def lifespan(app):
        app.state.task, app.state.retraining = await make_task(), None
        if not await anyio.Path(artifact).exists():
            await fa.save(await train(updates), artifact)
        app.state.served = Served(await fa.load(artifact, app.state.task), 0)
        await fa.prepare(app.state.served.fitted, draws=DRAWS)
        # Tracing holds the interpreter lock, so it is done now and not while requests wait.
        await fa.prepare(app.state.task)
        app.state.series, app.state.feeds = await make_series(), set()
        async with anyio.create_task_group() as app.state.background:
            yield
            app.state.background.cancel_scope.cancel()

    app = FastAPI(title="Posteriors", lifespan=lifespan, max_body_size=2**20)
    app.include_router(feeds.router)

    @app.exception_handler(RequestValidationError)
    async def malformed(request, error):
        """The default reply repeats the input, and fails where that has a NaN."""
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        return _reply({"detail": "; ".join(faults)}, 422)

    @app.get("/model")
    async def model():
        served = app.state.served
        variables = {
            str(name): {"expects": variable.support.describe(), "shape": variable.shape}
            for name, variable in app.state.task.schema.items()
        }
        return {
            "variables": variables,
            "targets": app.state.task.targets,
            "generation": served.generation,
            "feeds": len(app.state.feeds),
            "warnings": served.fitted.warnings,
        }

    @app.post("/posterior")
    async def posterior(question: Question):
        served = app.state.served
        try:
            answer = await fa.infer(
                served.fitted,
                question.observed,
                draws=question.draws,
                exact=None if question.exact else False,
                seconds=SECONDS,
                seed=question.seed,
            )
        except fa.FoersterError as error:
            if not isinstance(error, ValueError | TypeError):
                raise
            return _reply({"detail": str(error)}, 422)
        reply = {
            "generation": served.generation,
            "summary": answer.summary().to_dict(),
            "exact": answer.exact,
            "warnings": answer.warnings,
        }
        return JSONResponse(reply | answer.to_dict() if question.with_draws else reply)

    @app.post("/retraining", status_code=202)
    async def retrain(order: Order | None = None):
        order = order or Order()
        if app.state.retraining and app.state.retraining.running:
            raise HTTPException(409, "A retraining is under way. Wait for it, or DELETE it.")

        async def work(on_progress):
            fitted = await train(order.updates, order.seed, on_progress)
            with anyio.CancelScope(shield=True):  # the file and the served model change together
                await fa.save(fitted, artifact)
                app.state.served = Served(fitted, app.state.served.generation + 1)

        app.state.retraining = Retraining()
        app.state.background.start_soon(app.state.retraining.run, work)
        return app.state.retraining.status

    def latest() -> Retraining:
        if app.state.retraining is None:
            raise HTTPException(404, "Nothing has been retrained. POST /retraining first.")
        return app.state.retraining

    @app.get("/retraining")
    async def follow():
        lines = (json.dumps(status) + "\n" async for status in latest().follow())
        return StreamingResponse(lines, media_type="application/x-ndjson")

    @app.delete("/retraining")
    async def cancel():
        retraining = latest()
        await retraining.cancel()
        return retraining.status

    return app


def _reply(content, status):
    """A message may quote the client's text, which need not be valid Unicode."""
    return Response(json.dumps(content), status, media_type="application/json")
