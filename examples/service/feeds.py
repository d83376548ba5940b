"""A WebSocket on which each client sends the readings of a series, and gets a posterior for each.

A tracker runs nothing between two readings, so the end of this handler is all the cleaning up.
"""

import contextlib
import json
from typing import Annotated

from fastapi import APIRouter, Query, WebSocket, WebSocketDisconnect, status

import foerster_async as fa

MOST_FEEDS = 100
"""Each holds some megabytes of particles."""

router = APIRouter()


@router.websocket("/track")
async def track(
    socket: WebSocket,
    seed: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    particles: Annotated[int | None, Query(ge=256, le=100_000)] = None,
):
    state = socket.app.state
    with contextlib.suppress(WebSocketDisconnect):
        await socket.accept()
        if len(state.feeds) >= MOST_FEEDS:
            await socket.close(status.WS_1013_TRY_AGAIN_LATER, "Too many feeds are open.")
            return
        tracker = fa.track(state.series, particles=particles, seed=seed)
        state.feeds.add(tracker)
        try:
            while (message := await socket.receive())["type"] == "websocket.receive":
                reply = await _answer(tracker, message.get("text") or message.get("bytes") or "")
                await socket.send_text(json.dumps({"readings": tracker.readings, **reply}))
        finally:
            state.feeds.remove(tracker)


async def _answer(tracker, text):
    """A bad reading is answered too, and leaves the tracker as it was."""
    try:
        reading = json.loads(text)
    except (ValueError, RecursionError):
        return {"detail": 'A reading must be JSON, such as {"y": 1.3}.'}
    try:
        posterior = await tracker.update(reading)
    except fa.FoersterError as error:
        return {"detail": str(error)}
    return {"summary": posterior.summary().to_dict(), "warnings": posterior.warnings}
