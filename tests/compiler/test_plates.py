"""Nested repeats and scans, against a run that takes one member after another."""

import contextlib
import dataclasses
import itertools
import math
import pickle

import anyio
import numpy as np
import pytest

import foerster_async as fa
from foerster_async import call, deterministic, dist, repeat, result, sample, scan
from foerster_async.compiler.interpreter import Interpreter
from foerster_async.compiler.ordering import Loop
from foerster_async.compiler.stored import Unstorable, restored, stored
from foerster_async.compiler.verify import Verifier
from foerster_async.runtime import jobs, records
from foerster_async.simulation.seeding import Seeding
from tests.compiler.plain import assert_batched_like_plain, define


async def one_by_one(generator, task, noise, values, scope=(), at=()):
    """Shares nothing with the driver. Each member reads its own cell of its site's noise."""
    sent = None
    while True:
        try:
            effect = await generator.asend(sent)
        except StopAsyncIteration:
            return None
        kind, sent = type(effect).__name__, None
        if kind == "Result":
            return effect.value
        if kind in ("Repeat", "Scan"):
            inner = (*scope, effect.scope)
            state = (effect.start,) if kind == "Scan" else ()
            for member in range(task.axes[inner if scope else inner[0]].most):
                body = effect.function(*state, *effect.args)
                left = await one_by_one(body, task, noise, values, inner, (*at, member))
                state = (left,) * len(state)
            continue
        name = (*scope, effect.name) if scope else effect.name
        if kind == "Sample":
            sent = effect.distribution.push(task.sites[name].noise_in(noise)[at])
        else:
            sent = effect.value
        values.setdefault(name, []).append(np.array(sent))


async def assert_rows_are_sequential(task, rows=6):
    bank = await fa.simulate(task, rows, seed=3)
    for row, noise in enumerate(Seeding(3).noise(task.noise_width, 0, rows)):
        values = {}
        await one_by_one(task.simulator(*task.args), task, noise, values)
        for name, members in values.items():
            expected = np.reshape(members, task.sites[name].shape)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(bank[name][row], expected, 1e-9, 1e-9, err_msg=name)
            else:
                assert bank[name][row].tolist() == expected.tolist(), name


def run_program(task, noise, given=None):
    plan = task.plan(None, list(given or ()))
    return plan.run(task.ordered_sites, Interpreter(slice(None), given), noise)


def assert_stored_alike(task):
    data = records.seal("program", records.VERSION, stored(task))
    unsealed = records.unseal(data, "program", records.VERSION, "it")
    loaded = restored(records.read(unsealed, type(stored(task)), "it"), task.problem)
    for lengths in {}, dict.fromkeys(task.axes, 2):
        one, two = task.resized(lengths), loaded.resized(lengths)
        noise = np.random.default_rng(0).standard_normal((4, one.noise_width))
        expected, found = run_program(one, noise), run_program(two, noise)
        for index, column in expected.items():
            np.testing.assert_array_equal(column, found[index])


async def pupil(level, sigma):
    score = yield sample("score", dist.Normal(level, sigma), shape=2)
    yield deterministic("best", max(score[0], score[1]))


async def classroom(school, sigma):
    level = yield sample("level", dist.Normal(school if school > 0 else 2 * school, 1))
    yield repeat("pupil", pupil, level, sigma, count=range(1, 5))
    yield sample("after", dist.Normal(level, 1))


async def school(mu, sigma):
    effect = yield sample("effect", dist.Normal(mu, 1))
    yield repeat("class", classroom, effect, sigma, count=range(2, 4))


async def district():
    mu = yield sample("mu", dist.Normal(0, 1))
    sigma = yield sample("sigma", dist.HalfNormal(1))
    yield repeat("school", school, mu, sigma, count=range(2, 7))


def series(step, start, count=range(1, 13)):
    async def simulator():
        a = yield sample("a", dist.Uniform(0.1, 0.9))
        yield scan("t", step, start(a) if callable(start) else start, a, count=count)
        yield sample("after", dist.Normal(a, 1))

    return simulator


async def volatility(h, a):
    h = yield sample("h", dist.Normal(a * h, 0.3))
    yield sample("y", dist.Normal(0, math.exp(h / 2)))
    yield result(h)


async def garch(variance, a):
    y = yield sample("y", dist.Normal(0, math.sqrt(variance)))
    yield result(0.1 + a * y**2 / 2 + 0.4 * variance)


async def two_lags(state, a):
    last, before = state
    y = yield sample("y", dist.Normal(a * last - 0.2 * before, 1))
    yield result((y, last))


async def in_a_dict(state, a):
    kick = yield sample("kick", dist.Normal(0, 1))
    position = state["position"]
    position += a * state["speed"]
    yield deterministic("position", position)
    yield result({"speed": state["speed"] + kick, "position": position})


async def weather(today, a):
    stays = yield sample("stays", dist.Flip(a))
    today = today if stays else {"dry": "wet", "wet": "snow", "snow": "dry"}[today]
    yield sample("y", dist.Normal({"dry": 0, "wet": 3, "snow": -3}[today], 1))
    yield result(today)


async def hidden_markov(z, a):
    z = yield sample("z", dist.Categorical([[a, 1 - a, 0.1], [1, 1, 1], [0.2, 0.2, a]][z]))
    yield sample("y", dist.Normal([-1, 0, 4][z], 1))
    yield result(z)


async def stationary(last, a):
    mean, sd = (0.0, 1.0) if last is None else (a * last, math.sqrt(1 - a * a))
    yield result((yield sample("y", dist.Normal(mean, sd))))


async def late_change(day, a):
    yield sample("y", dist.Normal(a if day < 9 else -a, 1))
    yield result(day + 1)


async def weekly(day, a):
    yield sample("y", dist.Normal([1, 2, 3, 4, 5, a, a][day % 7], 1))
    yield result(day + 1)


async def rarely_a_float(level, a):
    yield result(0.5 if (yield sample("y", dist.Normal(level, 1))) > 6 else 1)


async def epidemic(state, a):
    susceptible, infected = state
    new = yield sample("new", dist.Binomial(susceptible, 1 - math.exp(-a * infected / 50)))
    yield result((susceptible - new, new))


async def stateless(_, a):
    yield sample("y", dist.Normal(a, 1))


async def sensor(level):
    yield sample("y", dist.Normal(level, 1))


async def with_sensors(level, a):
    level = yield sample("level", dist.Normal(a * level, 1))
    yield repeat("sensor", sensor, level, count=range(1, 5))
    yield result(level)


async def with_a_scan(level, a):
    level = yield sample("level", dist.Normal(a * level, 1))
    yield scan("u", garch, 1 + level**2, a, count=4)
    yield result(level)


async def panel():
    async def subject(a):
        first = yield sample("first", dist.Normal(0, 1))
        yield scan("day", with_sensors, first, a, count=range(1, 8))

    yield repeat("subject", subject, (yield sample("a", dist.Uniform(0, 1))), count=range(1, 5))


MODELS = {
    "three levels": district,
    "a hidden level": series(volatility, lambda a: -a),
    "a recursion": series(garch, 1),
    "a tuple": series(two_lags, (0, 0.0)),
    "a dict of arrays": series(in_a_dict, lambda a: {"position": np.zeros(2), "speed": a}),
    "a label": series(weather, "dry"),
    "an index": series(hidden_markov, 0),
    "a start of None": series(stationary, None),
    "a late branch": series(late_change, 0),
    "a day of the week": series(weekly, 0),
    "a state that is rarely a float": series(rarely_a_float, 0),
    "counts": series(epidemic, (100, 5)),
    "no state": series(stateless, None),
    "one step": series(volatility, 0.0, count=1),
    "a scan in a scan": series(with_a_scan, 0.0),
    "a repeat in a scan in a repeat": panel,
}


@pytest.mark.parametrize("model", MODELS)
async def test_every_way_of_running_gives_the_same_rows(model):
    task = await fa.compile(MODELS[model])
    task.problem.check()
    assert not [branch for branch in task.program.unverified if branch.taken.plates]
    for each in task, task.resized({name: axis.most + 2 for name, axis in task.axes.items()}):
        await assert_batched_like_plain(each, rows=4)
        await assert_rows_are_sequential(each, rows=3)
    assert_stored_alike(task)


def generated(seed):
    """A simulator of randomly nested repeats and scans, with branches and steps that may raise."""
    rng, numbers, functions = np.random.default_rng(seed), itertools.count(), []
    forms = ["{} + {} / 2", "math.sin({}) * {}", "max({}, {})", "np.tanh([{}, {}]).sum()", "{1}"]
    risky = ["{0} if {1} > 0.3 else -{1}", "math.sqrt({} + 4.0) - {}"]

    def value(known):
        pool = risky if rng.random() < 0.15 else forms
        return rng.choice(pool).format(*rng.choice(known, 2))

    def function(parameters, depth, is_step=False):
        name, known, lines = f"f{next(numbers)}", [*parameters, "0.7"], []
        known += ["s[0]", "s[1]"] * 2 * is_step
        for line in range(rng.integers(2, 5)):
            site, kind = (
                f"v{next(numbers)}",
                int(rng.integers(4 if line and depth < 3 else 1 + bool(line))),
            )
            if kind < 2:
                made = "deterministic({!r}, {})" if kind else "sample({!r}, dist.Normal({}, 1))"
                lines.append(f"{site} = yield " + made.format(site, value(known)))
                known.append(site)
            else:
                inner = function(["p", "q"], depth + 1, kind == 3)
                start = f"({value(known)}, 0), " * (kind == 3)
                effect, count = ("repeat", "scan")[kind - 2], rng.integers(1, 5)
                arguments = f"{start}{value(known)}, {value(known)}, count={count}"
                lines.append(f"yield {effect}({site!r}, {inner}, {arguments})")
        lines += [f"yield result(({value(known)}, {value(known)}))"] * is_step
        header = f"async def {name}({', '.join(['s'] * is_step + parameters)}):"
        functions.append("\n    ".join([header, *lines]))
        return name

    name = function([], 0)
    return define("from foerster_async import repeat, scan\n" + "\n".join(functions), name)


@pytest.mark.parametrize("seed", range(7))
async def test_generated_nestings_make_the_generators_rows(seed):
    task = await fa.compile(generated(seed))
    assert task.compilation.vectorized or "64 paths" in str(task.compilation)
    bank = await fa.simulate(task, 6, seed=3, failures=fa.Failures(drop=True))
    kept = 0
    for noise in Seeding(3).noise(task.noise_width, 0, 6):
        values = {}
        with contextlib.suppress(ValueError):
            await one_by_one(task.simulator(), task, noise, values)
            kept += 1
            for name, members in values.items():
                np.testing.assert_allclose(bank[name][kept - 1].ravel(), members, 1e-7, 1e-7)
    assert kept == len(bank)
    if task.compilation.vectorized:
        assert_stored_alike(task)


async def test_plates_describe_the_nesting():
    task = await fa.compile(district, targets=["mu", "effect", ("class", "level")])
    outer, middle, inner = task.problem.plates
    score = ("school", "class", "pupil", "score")
    assert task.problem.plates_of[score] == (outer, middle, inner)
    assert task.problem.plates_of["mu"] == ()
    assert (inner.name, inner.parent, inner.fewest, inner.most) == (score[:3], 1, 1, 4)
    assert task.schema[score].shape == (6, 3, 4, 2)
    assert task.targets == ("mu", ("school", "effect"), ("school", "class", "level"))
    assert task.parents[score] == {"sigma", ("school", "class", "level")}
    assert all(plate.independent for plate in task.problem.plates)

    small = task.resized({"school": 1, score[:3]: 2})
    assert small is task.resized({score[:3]: 2, "school": 1})
    assert small.schema[score].shape == (1, 3, 2, 2)
    assert (small.fingerprint, small.problem.plates[0].fewest) == (task.fingerprint, 1)
    assert pickle.loads(pickle.dumps(small)).problem == small.problem

    joined = await fa.compile(district, hidden=[("school", "effect")])
    assert [plate.independent for plate in joined.problem.plates] == [True, False, True]


async def test_compiling_runs_as_many_members_whatever_the_counts():
    async def runs_at(count):
        calls = itertools.count()

        async def leaf(state):
            yield call(next, calls)
            yield result((yield sample("y", dist.Normal(state, 1))))

        async def group():
            yield scan("day", leaf, 0.0, count=count)

        async def simulator():
            yield repeat("group", group, count=range(1, count + 1))

        task = await fa.compile(simulator)
        return task, next(calls)

    task, calls = await runs_at(5000)
    assert calls < 10_000
    with pytest.raises(ValueError, match=r"5,000 of 'group'.*resized"):
        await fa.simulate(task, 1)
    bank = await fa.simulate(task.resized({"group": 2, ("group", "day"): 3}), 5)
    assert bank["group", "day", "y"].shape == (5, 2, 3)


async def test_only_a_cycle_needs_a_loop():
    task = await fa.compile(MODELS["a hidden level"])
    h, y = (task.sites["t", name].index for name in "hy")
    (loop,) = [step for step in task.program.order([y]) if isinstance(step, Loop)]
    assert h in loop.body
    assert y not in loop.body
    assert not any(isinstance(step, Loop) for step in task.program.order([y], given=[h]))


async def test_a_state_made_of_given_sites_is_shifted():
    async def step(state, a):
        yield deterministic("lags", np.array(state))
        yield result(((yield sample("y", dist.Normal(a * state[1], 1))), state[0]))

    task = await fa.compile(series(step, lambda a: (a, 7.0)))
    y = np.arange(24.0).reshape(2, 12)
    drawn = run_program(task, np.zeros((2, task.noise_width)), {("t", "y"): y})
    lags = drawn[task.sites["t", "lags"].index]
    assert lags[1, :3].tolist() == [[0.5, 7], [12, 0.5], [13, 12]]


async def test_the_graph_follows_the_state_backwards():
    async def step(last, a):
        yield deterministic("echo", 2 * last)
        x = yield sample("x", dist.Normal(last, 1))
        yield result((yield sample("y", dist.Normal(a, 1))) + 0 * a)
        yield deterministic("never", x)

    task = await fa.compile(series(step, 0.0))
    assert task.parents["t", "x"] == {"a", ("t", "y")}
    assert (("t", "y"), ("t", "x")) in task.attention_edges
    assert task.problem.derived == (("t", "echo"),)
    assert task.problem.structure.parents is None
    assert ("t", "echo") in (await fa.compile(series(step, 0.0), hidden=["y"])).schema


@pytest.mark.parametrize("source", ["rng", "await", "call"])
async def test_plain_runs_in_nested_plates(source):
    async def step(level):
        yield deterministic("before", level)
        if source == "await":
            await anyio.sleep(0)
        noise = (yield fa.rng()).normal() if source == "rng" else 0.0
        level = (yield call(lambda x: float(str(x)), level)) if source == "call" else level
        yield result((yield sample("level", dist.Normal(level + noise, 1))))

    async def subject(mu):
        yield scan("day", step, mu, count=range(1, 9))

    async def simulator():
        yield repeat("subject", subject, (yield sample("mu", dist.Normal(0, 1))), count=5)

    task = await fa.compile(simulator)
    assert not task.compilation.vectorized
    assert task.problem.plates[0].independent
    assert (("subject", "day", "before") in task.schema) == (source != "call")
    bank = await fa.simulate(task.resized({"subject": 4}), 30, seed=0)
    before, level = bank["subject", "day", "before"], bank["subject", "day", "level"]
    assert level.shape == (30, 4, 8)
    assert (before[..., 1:] == level[..., :-1]).all()
    assert (before[..., 0] == bank["mu"][:, None]).all()
    assert np.var(level - before) == pytest.approx(2 if source == "rng" else 1, rel=0.15)


async def test_a_step_in_jax():
    import jax.numpy as jnp

    async def step(state, a):
        x = yield sample("x", dist.Normal(jnp.tanh(state) * a, 1))
        yield result(jnp.sin(x) + state / 2)

    task = await fa.compile(series(step, 0.0, count=8))
    await assert_batched_like_plain(task, rows=3, tolerance=1e-4)


async def test_rows_that_raise_in_a_late_step_are_dropped():
    async def step(level, a):
        level = yield sample("level", dist.Normal(level - a / 2, 0.1))
        yield deterministic("unused", float(math.log(level) > 0))
        yield result(level)

    task = await fa.compile(series(step, 3.0))
    plain = dataclasses.replace(task, program=None)
    failures = fa.Failures(drop=True)
    one, two = [await fa.simulate(each, 40, seed=0, failures=failures) for each in (task, plain)]
    assert task.compilation.vectorized
    assert 0 < one.dropped.count == two.dropped.count < 40
    assert (one["t", "level"] > 0).all()


@pytest.mark.parametrize(("error", "refused"), [(1e-15, False), (1e-2, True)])
async def test_a_long_chaotic_series_may_drift_from_its_program_only_by_rounding(error, refused):
    drift = [0.0]

    async def ricker(size, a):
        size = 45 * size * math.exp(-size + (yield sample("shock", dist.Normal(0, 0.01))))
        yield sample("count", dist.Poisson(10 * size))
        yield result(size * (1 + drift[0]))

    task = await fa.compile(series(ricker, 1.0, count=300))
    drift[0], origin = error, task.program.origin
    noise = np.random.default_rng(0).standard_normal((4, task.noise_width))
    runs = await jobs.run(lambda job: [origin.prober(job).attempt(0, row=row) for row in noise])
    counts = run_program(task, noise)[task.sites["t", "count"].index]
    assert (counts[0] != runs[0].visits["t", "count"].value).any()
    assert bool(Verifier(task.program, origin.sites).first_mismatch(runs)) == refused


async def test_a_value_that_leaves_its_plate_is_not_traced():
    async def simulator():
        seen = []

        async def trial():
            seen.append((yield sample("x", dist.Normal(0, 1))))

        yield repeat("trial", trial, count=6)
        yield sample("y", dist.Normal(sum(seen), 1e-6))

    task = await fa.compile(simulator)
    assert "used outside it" in str(task.compilation)
    bank = await fa.simulate(task, 5)
    np.testing.assert_allclose(bank["y"], bank["trial", "x"].sum(1), atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: {"start": state.next},
        lambda state: {"example": np.zeros(3)},
        lambda state: {"next": 10**6},
        lambda state: {"plates": (("t", 1, 10**9, True),)},
        lambda state: {"plates": ()},
    ],
)
async def test_a_stored_state_that_does_not_fit_is_refused(change):
    task = await fa.compile(MODELS["a recursion"])
    (state,) = stored(task).states
    damaged = dataclasses.replace(state, **change(state))
    with pytest.raises(ValueError, match="its program"):
        restored(dataclasses.replace(stored(task), states=(damaged,)), task.problem)


async def test_a_scan_whose_loop_would_be_too_long_is_not_stored():
    with pytest.raises(Unstorable):
        stored(await fa.compile(series(garch, 1.0, count=1_000_000)))
    assert stored(await fa.compile(series(garch, 1.0, count=100_000))).states


async def forgets_its_result(state, a):
    yield sample("y", dist.Normal(state, 1))


async def skips_a_site(day, a):
    if day != 2:
        yield sample("y", dist.Normal(0, 1))
    yield result(day + 1)


async def twice(state, a):
    yield sample("y", dist.Normal(0, 1))
    yield result((yield sample("y", dist.Normal(0, 1))))


async def drawn_count():
    count = yield sample("count", dist.Poisson(20))
    yield repeat("trial", sensor, 0.0, count=count + 5)


async def endless():
    yield sample("x", dist.Normal(0, 1))
    yield repeat("inner", endless, count=2)


@pytest.mark.parametrize(
    ("simulator", "message"),
    [
        (series(forgets_its_result, 0.0), "yield result"),
        (series(skips_a_site, 0), "Step 2 of scan"),
        (series(twice, 0.0), "used twice"),
        (drawn_count, "count of 'trial' differs"),
        (endless, "more than 5 repeats"),
    ],
)
async def test_refusals(simulator, message):
    with pytest.raises(fa.SimulatorError, match=message):
        await fa.compile(simulator)


async def test_a_list_of_any_length_in_a_repeat():
    async def unit(rate):
        generator = yield fa.rng()
        times = yield deterministic("times", sorted(generator.random(generator.poisson(rate))))
        yield deterministic("count", len(times))

    async def simulator():
        yield repeat("unit", unit, (yield sample("rate", dist.Uniform(1, 4))), count=range(1, 7))

    events = fa.support.Sequence(fa.support.Interval(0, 1), most=30)
    task = await fa.compile(simulator, schema={("unit", "times"): events})
    bank = await fa.simulate(task, 20, seed=0)
    assert task.schema["unit", "times"].shape == (6, 30)
    assert (np.vectorize(len)(bank["unit", "times"]) == bank["unit", "count"]).all()
    with pytest.raises(ValueError, match="a sequence, which can only be observed"):
        await fa.compile(simulator, schema={("unit", "times"): events}, targets=["times"])
