"""The examples that follow a feed. The service is called in this process, as a server calls it."""

import gc
import json
import threading

import anyio
import pytest
from fastapi import FastAPI
from matplotlib.image import imread

import foerster_async as fa
from examples import volatility
from examples.service import feeds
from examples.service.model import make_series


@pytest.fixture
async def app():
    app = FastAPI()
    app.include_router(feeds.router)
    app.state.series, app.state.feeds = await make_series(), set()
    return app


async def session(app, texts, seed=0, replies_heard=None):
    """The replies to a client that sends these, and then vanishes, perhaps before it has all."""
    query = f"seed={seed}&particles=256".encode()
    scope = {"type": "websocket", "path": "/track", "query_string": query, "headers": []}
    messages = [{"type": "websocket.receive", "text": text} for text in texts]
    events, replies = iter([{"type": "websocket.connect"}, *messages]), []

    async def receive():
        await anyio.lowlevel.checkpoint()
        return next(events, {"type": "websocket.disconnect", "code": 1006})

    async def send(event):
        if event["type"] == "websocket.close":
            replies.append(event["code"])
        elif event["type"] == "websocket.send":
            if len(replies) == replies_heard:
                raise OSError("The client is gone.")
            replies.append(json.loads(event["text"]) | {"open": len(app.state.feeds)})

    await app(scope, receive, send)
    return replies


async def test_fifty_feeds_are_not_mixed_up_and_leave_nothing(app):
    series = [[{"y": (client - 25) / 20 + day / 10} for day in range(3)] for client in range(50)]
    threads, replies = set(threading.enumerate()), {}

    async def client(number):
        texts = map(json.dumps, series[number])
        replies[number] = await session(app, texts, number, 2 if number % 5 == 0 else None)

    async with anyio.create_task_group() as group:
        for number in range(50):
            group.start_soon(client, number)
    gc.collect()
    assert not any(type(each) is fa.Tracker for each in gc.get_objects())
    assert set(threading.enumerate()) <= threads
    assert max(each[0]["open"] for each in replies.values()) == 50
    for number, readings in enumerate(series):
        alone = fa.track(app.state.series, readings, particles=256, seed=number)
        expected = [posterior.summary().to_dict() async for posterior in alone]
        assert [r["summary"] for r in replies[number]] == expected[: 3 if number % 5 else 2]


async def test_a_bad_message_is_answered_and_the_feed_goes_on(app, monkeypatch):
    bad = ["{", '{"y": NaN}', '{"price": 1}', "[1]", '{"y": {"a": 1}}']
    replies = await session(app, ['{"y": 1}', *bad, '{"y": null}'])
    assert [(r["readings"], "detail" in r) for r in replies] == [
        (1, False),
        *[(1, True)] * 5,
        (2, False),
    ]
    monkeypatch.setattr(feeds, "MOST_FEEDS", 0)
    assert await session(app, ['{"y": 1}']) == [1013]


async def test_the_example_tracks_the_returns_and_draws_them(tmp_path):
    posterior = await volatility.main(tmp_path / "picture.png", days=100)
    assert posterior["mu"].mean() == pytest.approx(-0.42, abs=0.06)  # by a sum over a grid
    assert imread(tmp_path / "picture.png").std() > 0
