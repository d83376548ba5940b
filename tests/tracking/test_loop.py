"""Feeds, errors and cancellation, under both event loops; and the network's turn."""

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from unittest import mock

import anyio
import numpy as np
import pandas as pd
import pytest

import foerster_async as fa
from examples.benchmarks.tracking_models import level
from foerster_async import deterministic, dist, result, sample
from foerster_async.tracking.filter import ParticleFilter
from tests.inference.untrained import untrained
from tests.models import gaussian

READINGS = [{"y": y} for y in (0.3, 1.0, 0.8, 1.9)]


def on_both_loops(test):
    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    def run(track, backend):
        anyio.run(test, track, backend=backend)

    return run


@pytest.fixture(scope="module")
def task():
    return anyio.run(functools.partial(fa.compile, level, causal=True))


@pytest.fixture
def track(task):
    return functools.partial(fa.track, task, particles=1024, draws=50, seed=1)


async def drifts(tracker):
    return [posterior["drift"].tolist() async for posterior in tracker]


async def feed(readings, log):
    try:
        for reading in readings:
            log.append(reading)
            await anyio.lowlevel.checkpoint()
            yield reading
    finally:
        log.append("closed")


@on_both_loops
async def test_every_form_of_feed_and_of_gap_gives_the_same(track):
    expected = await drifts(track(READINGS))
    assert await drifts(track(feed(READINGS, []))) == expected
    assert await drifts(track(pd.DataFrame(READINGS))) == expected
    assert await drifts(track(row for _, row in pd.DataFrame(READINGS).iterrows())) == expected
    assert await drifts(track({("day", "y"): r["y"], "note": "a"} for r in READINGS)) == expected
    assert await drifts(track(READINGS, seed=2)) != expected
    gaps = None, {}, {"y": None}, {"y": np.nan}
    found = [await drifts(track([gap, *READINGS], nan="missing")) for gap in gaps]
    assert found == [found[0]] * 4
    assert (await track().update({"day": "Monday", "y": 1})).labels["day"] == ["Monday"]


@on_both_loops
async def test_a_slow_consumer_is_never_read_ahead_of_and_may_leave(track):
    log, threads = [], set(threading.enumerate())
    async with contextlib.aclosing(track(feed(itertools.cycle(READINGS), log))) as tracker:
        async for _ in tracker:
            await anyio.wait_all_tasks_blocked()
            assert len(log) == tracker.readings
            assert set(threading.enumerate()) <= threads
            if tracker.readings == 3:
                break
    assert log[3:] == ["closed"]


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"y": np.nan}, "NaN"),
        ({"y": np.inf}, "finite"),
        ({"y": "high"}, "'y'"),
        ({"y": [1, 2]}, "'y'"),
        ({"price": 1}, "'price'"),
        ({"y": 1, "drift": 0}, "observed="),
        ({"y": 1e200}, "can hardly give"),
        (1.5, "mapping"),
    ],
)
async def test_a_bad_reading_is_named_and_loses_nothing(track, position, bad, message):
    tracker = track([*READINGS[:position], bad, *READINGS[position:]])
    with pytest.raises(fa.FoersterError, match=f"Reading {position}: .*{message}"):
        await drifts(tracker)
    assert await drifts(tracker) == (await drifts(track(READINGS)))[position:]


@on_both_loops
async def test_an_error_of_the_feed_comes_through_as_it_is(track):
    async def failing():
        yield READINGS[0]
        raise ConnectionError("gone")

    tracker = track(failing())
    with pytest.raises(ConnectionError, match=r"^gone$"):
        await drifts(tracker)
    posterior = await tracker.update(READINGS[1])
    assert posterior["drift"].tolist() == (await drifts(track(READINGS)))[1]


@on_both_loops
async def test_a_cancelled_reading_is_taken_up_again(track):
    tracker, threads, began = track(READINGS), set(threading.enumerate()), threading.Event()
    await anext(tracker)

    def endless(*arguments):
        began.set()
        while True:
            arguments[-1]()

    with mock.patch.object(ParticleFilter, "advance", endless):
        async with anyio.create_task_group() as group:
            group.start_soon(drifts, tracker)
            while not began.is_set():
                await anyio.lowlevel.checkpoint()
            with pytest.raises(RuntimeError, match="still busy"):
                await tracker.update({})
            group.cancel_scope.cancel()
    assert set(threading.enumerate()) <= threads
    assert await drifts(tracker) == (await drifts(track(READINGS)))[1:]


@on_both_loops
async def test_it_can_be_cancelled_while_the_feed_is_silent(track):
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        tracker = track(receive)
        async with anyio.create_task_group() as group:
            group.start_soon(drifts, tracker)
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        await send.send(READINGS[0])
        assert (await anext(tracker)).diagnostics["readings"] == 1


@pytest.mark.parametrize("state_is_seen", [False, True])
async def test_no_reading_is_kept_for_long(track, state_is_seen, monkeypatch):
    monkeypatch.setattr("foerster_async.tracking.filter.MOST_KEPT", 80)
    names = ["y", "level"] if state_is_seen else ["y"]
    tracker = track([dict.fromkeys(names, 0.1 * day) for day in range(83)])
    tables = [weakref.ref(posterior.observation) async for posterior in tracker]
    gc.collect()
    assert not any(table() for table in tables[1:-1])


async def test_what_cannot_be_tracked_is_refused(task, track):
    with pytest.raises(ValueError, match="has none"):
        fa.track(await fa.compile(gaussian), READINGS)
    with pytest.raises(TypeError, match="a mapping for each step"):
        track({"y": [1, 2]})
    with pytest.raises(ValueError, match="no network"):
        track(READINGS, exact=False)
    with pytest.raises(ValueError, match="particles must be at most"):
        await drifts(track(READINGS, particles=2**27))
    with pytest.raises(ValueError, match="start of the readings"):
        await drifts(track(READINGS, observed={"y": [1, 2]}))


async def test_one_step_does_not_pass_for_a_series(task, track):
    posterior = await anext(track(READINGS))
    for call in (
        lambda: fa.predictive(posterior, ahead=1),
        lambda: fa.refine(task, posterior),
        lambda: fa.abduct(task, posterior),
        lambda: fa.to_arviz(posterior),
    ):
        with pytest.raises(fa.UnsupportedError, match="only its latest step"):
            await call()
    assert list(posterior.to_pandas()) == ["drift", "step", "noise", "day[level,0]"]


async def blurred(before, rate):
    push = yield fa.given("push")
    now = yield sample("level", dist.Normal(rate * before + push, 1))
    error = yield sample("error", dist.Normal(0, 1))
    yield deterministic("y", now + error**3)
    yield result(now)


async def implicit():
    rate = yield sample("rate", dist.Uniform(0, 1))
    yield deterministic("half", rate / 2)
    yield fa.scan("day", blurred, 0.0, rate, count=range(2, 5))


async def test_without_a_density_the_network_is_asked_about_the_latest_readings():
    roles = {"targets": ["rate", "level"], "hidden": ["error"], "design": {"push": [0, 1, -1, 2]}}
    fitted = await untrained(implicit, **roles)
    ys, pushes = [0.5, None, 2.0, -1.0, 1.5, 0.0], [0, 1, 0.5, -1, 0, 1]
    readings = [{"y": y, "push": push} for y, push in zip(ys, pushes, strict=True)]
    network = type(fitted.network)
    with mock.patch.object(network, "draw", autospec=True, side_effect=network.draw) as draw:
        found = [posterior async for posterior in fa.track(fitted, readings, seed=0)]
        await fa.infer(fitted, {"y": ys[2:], "push": pushes[2:]})
    tracked, inferred = (call.args for call in draw.call_args_list[-2:])
    assert np.array_equal(tracked[2], inferred[2])
    assert np.array_equal(tracked[3], inferred[3])
    places = fitted.codec.slots.of
    assert list(np.flatnonzero(tracked[4])) == [
        places["rate"].start,
        places["day", "level"].stop - 1,
    ]
    assert [any("latest 4" in w for w in p.warnings) for p in found] == [False] * 4 + [True] * 2
    assert found[1]["day", "y"].std() > 0
    assert found[-1]["half"] == pytest.approx(found[-1]["rate"] / 2)
    assert not found[-1].exact
    with pytest.raises(ValueError, match=r"'push'.* is missing"):
        await fa.track(fitted).update({"y": 1})
    for model, exact in (fitted, True), (fitted.task, None):
        with pytest.raises(fa.UnsupportedError, match="no density"):
            await anext(fa.track(model, readings, exact=exact))


async def test_a_learned_step_warns_of_its_inputs_and_derives_nothing_from_a_false_state():
    async def day(before):
        total = yield deterministic("total", before + (yield sample("rain", dist.Normal(0, 1))))
        yield sample("y", dist.Normal(total + (yield fa.given("push")), 1))
        yield result(total)

    async def season():
        yield fa.scan("day", day, 0.0, count=range(1, 5))

    async def tomorrow(draw):
        yield deterministic("copy", draw["day", "total"])

    fitted = await untrained(season, targets=["rain"], design={"push": [0, 1, -1, 2]})
    readings = [{"y": 0, "push": 1}, {"y": 0, "push": 0}, {"y": 0, "push": 5000}]
    _, usual, far = [each async for each in fa.track(fitted, readings, exact=False, seed=0)]
    assert not usual.warnings
    assert any("design" in warning for warning in far.warnings)
    with pytest.raises(fa.FoersterError, match="earlier steps"):
        usual["day", "total"]
    with pytest.raises(fa.FoersterError, match="earlier steps"):
        await fa.predictive(usual, tomorrow)
