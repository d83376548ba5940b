"""Progress, cancellation, checkpoints, files and black boxes."""

import dataclasses
import json
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import foerster_async as fa
from examples.benchmarks import source as benchmark
from foerster_async import dist
from foerster_async.source import storage
from tests.source.populations import BlackBox, em_iterates, noisy
from tests.source.samples import make

SMALL = {"rounds": 2, "simulations": 400, "seed": 3}


async def assert_same(first, second):
    for source in first, second:
        assert source.outcome != "unfinished"
    draws = [(await source.sample(100, seed=0))["theta"] for source in (first, second)]
    np.testing.assert_array_equal(*draws)
    posteriors = [(await fa.infer(s.fitted, {"x": 1}, seed=0))["theta"] for s in (first, second)]
    np.testing.assert_array_equal(*posteriors)
    assert [entry.c2st for entry in first.history] == [entry.c2st for entry in second.history]


@pytest.mark.parametrize(
    ("backend", "options"),
    [("asyncio", {"accelerate": True}), ("trio", {"method": "pa-shared"})],
)
def test_a_cancelled_and_resumed_run_equals_a_whole_one(
    backend, options, noisy_task, readings, tmp_path
):
    options = SMALL | options | {"initial": {"theta": dist.Uniform(-1, 3)}}

    async def main():
        heard = []
        whole = await fa.estimate_source(noisy_task, readings, on_progress=heard.append, **options)
        assert [(p.phase, p.done, p.total, p.final) for p in heard if p.done == 1 or p.final] == [
            ("round", 1, 2, False),
            ("round", 2, 2, True),
        ]
        assert heard[0].loss == whole.history[0].c2st
        with anyio.CancelScope() as scope:
            await fa.estimate_source(
                noisy_task,
                readings,
                on_progress=lambda _: scope.cancel(),
                checkpoint=tmp_path / "source",
                **options,
            )
        assert scope.cancelled_caught
        assert "foerster" not in [thread.name for thread in threading.enumerate()]
        part = await fa.load(tmp_path / "source", task=noisy_task)
        assert (part.outcome, len(part.history)) == ("unfinished", 1)
        assert not hasattr(part, "fitted")
        await assert_same(whole, await fa.resume(part))

    anyio.run(main, backend=backend)


async def test_a_black_box_runs_each_row_once_whatever_interrupts_it(readings, tmp_path):
    box = BlackBox()
    with ThreadPoolExecutor(2) as threads:
        whole = await fa.estimate_source(box.task, readings, executor=threads, **SMALL)
    assert len(box.runs) == 2 * 400
    exact = list(em_iterates(readings["x"], 2))[-1]
    assert whole.history[-1].mean["theta"] == pytest.approx(exact[0], abs=0.25)

    # In the first round's rows, then in its check rows, then in the second round's.
    flaky, path = BlackBox(fail_at=120), tmp_path / "source"
    with pytest.raises(ConnectionError):
        await fa.estimate_source(flaky.task, readings, checkpoint=path, **SMALL)
    with pytest.raises(fa.UnsupportedError, match="No round has ended"):
        await (await fa.load(path)).sample(1)
    for flaky.fail_at in (350, 500):
        with pytest.raises(ConnectionError):
            await fa.resume(await fa.load(path, task=flaky.task), checkpoint=path)
    await assert_same(whole, await fa.resume(await fa.load(path, task=flaky.task)))
    assert sorted(flaky.runs) == sorted(box.runs)

    one = await fa.estimate_source(box.task, readings, **SMALL | {"rounds": 1})
    await assert_same(whole, await fa.resume(fa.thaw(fa.freeze(one), box.task), rounds=1))


async def test_a_black_box_s_posterior_is_under_its_last_source(readings):
    source = await fa.estimate_source(BlackBox().task, readings, rounds=2, simulations=3000)
    mean, sd = source.history[-1].mean["theta"], source.history[-1].sd["theta"]
    theta = (await fa.infer(source.fitted, {"x": 1.0}, draws=20_000, seed=0))["theta"]
    # Under the source before, the mean would be about 1.0.
    assert theta.mean() == pytest.approx(mean + sd**2 / (sd**2 + 1) * (1 - mean), abs=0.08)


async def test_a_million_observations_take_bounded_memory(noisy_task, readings):
    x = np.random.default_rng(1).normal(2, 1.1, 1_000_000)
    await fa.estimate_source(noisy_task, readings, rounds=1, simulations=100)  # compiles
    tracemalloc.start()
    source = await fa.estimate_source(noisy_task, {"x": x}, rounds=1, simulations=400)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * x.nbytes  # even ten draws for each would be more
    assert source.history[0].mean["theta"] == pytest.approx(1, abs=0.25)


async def test_observations_too_large_to_store_are_asked_for(three_rounds, readings, monkeypatch):
    monkeypatch.setattr(storage, "MOST_OBSERVED_VALUES", 100)
    loaded = fa.thaw(fa.freeze(three_rounds), three_rounds.state.task)
    with pytest.raises(ValueError, match="Give them again"):
        await fa.resume(loaded, rounds=1)
    with pytest.raises(ValueError, match="observations differ"):
        await fa.resume(loaded, observations={"x": readings["x"][::-1]})
    rows = [{"x": x} for x in readings["x"].tolist()]
    await assert_same(three_rounds, await fa.resume(loaded, observations=rows))


async def test_files(three_rounds, noisy_task, tmp_path):
    await fa.save(three_rounds, tmp_path / "source")
    loaded = await fa.load(tmp_path / "source")
    assert isinstance(loaded, fa.Source)
    assert loaded.warnings == three_rounds.warnings
    await assert_same(three_rounds, loaded)
    with pytest.raises(fa.UnsupportedError, match="task=task"):
        await fa.resume(loaded, rounds=1)
    with pytest.raises(fa.StorageError, match="another task"):
        await fa.load(tmp_path / "source", await fa.compile(noisy, args=(2,), targets=["theta"]))
    with pytest.raises(TypeError, match="Source takes no budget="):
        await fa.resume(three_rounds, budget=fa.Budget(updates=1))
    data = fa.freeze(three_rounds)
    for damaged in data[:-9], data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]:
        with pytest.raises(fa.StorageError, match="damaged"):
            fa.thaw(damaged)
    for change in {"checked": 9}, {"flow": None}, {"reusable_rows": {"x": np.zeros((3, 2))}}:
        with pytest.raises(fa.StorageError, match="does not fit"):
            fa.thaw(storage.freeze(dataclasses.replace(three_rounds.state, **change)))


@pytest.mark.parametrize("path", sorted(make.FOLDER.glob("*.msgpack")), ids=lambda path: path.stem)
def test_a_kept_file_gives_its_draws_in_a_new_process(path):
    script = (
        "import anyio, json; import foerster_async as fa;"
        "from tests.source.samples import make;"
        f"print(json.dumps(anyio.run(make.answers, anyio.run(fa.load, {str(path)!r}))))"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=path.parents[3], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    kept = json.loads(path.with_suffix(".json").read_text())
    for name, values in json.loads(ran.stdout).items():
        np.testing.assert_allclose(values, kept[name], rtol=1e-3, atol=1e-4)


async def test_nothing_swaps_the_source_for_the_priors(three_rounds, noisy_task):
    fitted = fa.thaw(fa.freeze(three_rounds.fitted), noisy_task)
    posterior = await fa.infer(fitted, {"x": 1.0})
    for call in (
        lambda: fa.resume(fitted),
        lambda: fa.refine(fitted, posterior),
        lambda: fa.validate(fitted, fa.checks.calibration()),
    ):
        with pytest.raises(fa.UnsupportedError, match="estimated source"):
            await call()
    rows = await three_rounds.simulate(500, seed=0)
    checked = await fa.validate(fitted, fa.checks.calibration(simulations=rows))
    assert checked.deployment_status == "validation-passed"


async def test_the_benchmark_runs(tmp_path, capsys):
    small = "--rounds 1 --simulations 200 --observations 200".split()  # noqa: SIM905
    await benchmark.linear(benchmark.parse(["linear", "--parameters", "1", *small]))
    files = ["--results", str(tmp_path / "runs"), "--picture", str(tmp_path / "rounds.png")]
    await benchmark.table(benchmark.parse(["--tasks", "two_moons", *files, *small]))
    assert 0.5 < json.loads((tmp_path / "runs").read_text())["c2st"] <= 1
    assert "| two_moons | pa |" in capsys.readouterr().out
