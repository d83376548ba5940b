"""A saved model runs its program without the task, and a damaged program does no harm."""

import dataclasses
import tracemalloc
from collections import Counter

import anyio
import numpy as np
import pytest
from scipy import special

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, sample
from foerster_async.compiler.stored import Unstorable, restored, stored, writing
from foerster_async.fitted.files import KIND, Model
from foerster_async.runtime import records
from tests.compiler import idioms
from tests.density import harness
from tests.density.test_operations import program_of
from tests.inference.untrained import untrained


async def trial(m):
    yield sample("count", dist.Poisson(np.exp(m)))


async def varied():
    m = yield sample("m", dist.Normal(0, 0.5))
    s = yield sample("s", dist.Gamma(2, rate=2))
    kind = yield sample("kind", dist.Categorical([1, 2], ["a", "b"]))
    v = np.array([m, s, 1.0])
    cov = np.linalg.inv(np.eye(2) + np.outer(v[:2], v[:2]))
    yield sample("v", dist.MultivariateNormal(np.ones((2, 3)) @ v, cov))
    yield deterministic("d", np.quantile(v, [0.2, 0.7]) + np.interp(m, [0, 1], [2, 3]) / s)
    yield deterministic("e", np.round(v[int(m > 0)], 1) + 1 / m)
    yield sample("y", dist.Normal(m, 1) if kind == "a" else dist.Laplace(v.sum(), 1))
    yield repeat("t", trial, m, count=range(1, 4))


MUTANTS = 120
OBSERVED = {"v": [1.5, 2.0], "y": 0.5, "kind": "b", ("t", "count"): [1, 2]}


@pytest.fixture(scope="module")
def fitted():
    return anyio.run(untrained, varied)


@pytest.mark.parametrize("exact", [None, False])
async def test_the_draws_are_the_same_without_the_task(fitted, exact):
    alone = fa.thaw(fa.freeze(fitted))
    ours, theirs = [await fa.infer(f, OBSERVED, seed=3, exact=exact) for f in (alone, fitted)]
    assert ours.exact == theirs.exact == (exact is None)
    for name in ("m", "s", "d", "e"):
        np.testing.assert_array_equal(ours[name], theirs[name])


@pytest.mark.parametrize("first", range(8))
async def test_idioms_are_stored(first):
    chosen = [idiom for idiom in idioms.TRACED[first::8] if "stats.norm" not in idiom]
    task = await fa.compile(
        program_of(f"{c}\nyield deterministic('m{k}', m)" for k, c in enumerate(chosen))
    )
    data = records.unseal(
        records.seal(KIND, records.VERSION, stored(task)), KIND, records.VERSION, ""
    )
    alone = restored(records.read(data, type(stored(task)), ""), task.problem)
    observed, names = {f"y{k}": 0.3 for k in range(len(chosen))}, list(task.problem.derived)
    points, found = np.random.default_rng(first).normal(0, 2.5, (30, 3)), []
    for each in alone, task:
        joint = harness.joint_of(each, observed)
        derived, _ = joint.complete(points, len(points), names, np.random.default_rng(0))
        found.append([joint.log_density(points), *map(derived.get, names)])
    assert len(names) == len(chosen)
    np.testing.assert_equal(*found)


async def test_a_program_that_holds_code_gives_the_learned_draws_and_says_so():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        yield sample("y", dist.Normal(special.j0(m), 1))

    posterior = await fa.infer(fa.thaw(fa.freeze(await untrained(simulator))), {"y": 0.5})
    assert not posterior.exact
    assert any("task=task" in warning for warning in posterior.warnings)


async def test_a_matrix_that_is_singular_at_some_values_is_stored():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        yield sample("y", dist.Normal(np.linalg.inv(np.eye(2) * m), 1))

    task = await fa.compile(simulator)
    program = stored(task)
    sites = dataclasses.replace(program.sites[0], example=np.array(0.0)), program.sites[1]
    assert restored(dataclasses.replace(program, sites=sites), task.problem).plan()


async def test_a_program_past_the_limits_is_given_up_once(monkeypatch):
    task, tries = await fa.compile(varied), []
    monkeypatch.setattr(writing, "MOST_NODES", 5)
    monkeypatch.setattr(writing, "roots_of", lambda r, f=writing.roots_of: tries.append(r) or f(r))
    for _ in range(2):
        with pytest.raises(Unstorable):
            stored(task)
    assert len(tries) == 1


ODD = [
    *(None, True, -1, 0, 1, 2, 3, 7, 10**6, -(10**12), 10**30, 0.5, np.nan, np.inf, (), (0,), {}),
    *("", "a", "add", "power", "where", "take", "matrix", "sum", "diff", "object", "inv", "det"),
    *("Normal", "Dirichlet", "Binomial", "Categorical", "Flip", "...ij,...ja->...ia", (10**30, 1)),
    *(np.array("text"), np.array(3), np.array(True), np.zeros((2, 2)), np.arange(3), np.zeros(0)),
]


def mutated(value, rng):
    """With one part replaced, removed or repeated."""
    if dataclasses.is_dataclass(value):
        name = rng.choice([field.name for field in dataclasses.fields(value)])
        return dataclasses.replace(value, **{name: mutated(getattr(value, name), rng)})
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = list(value)[rng.integers(len(value))]
        return value | {key: mutated(value[key], rng)}
    if isinstance(value, tuple | list) and value and rng.random() < 0.95:
        i, j = rng.integers(len(value), size=2)
        parts = [(), (value[i],) * 2, (value[j],)][j % 3] if rng.random() < 0.1 else None
        return (
            *value[:i],
            *((mutated(value[i], rng),) if parts is None else parts),
            *value[i + 1 :],
        )
    if (
        isinstance(value, np.ndarray)
        and value.size
        and value.dtype.kind in "if"
        and rng.random() < 0.8
    ):
        changed, odd = value.copy(), [*range(-2, 30), 2**31 - 1]
        changed.flat[rng.integers(value.size)] = rng.choice(odd)
        return changed
    if type(value) is int and rng.random() < 0.7:
        return int(rng.integers(40))
    alike = [odd for odd in ODD if type(odd) is type(value) or rng.random() < 0.05] or ODD
    return alike[rng.integers(len(alike))]


async def fate(model, program):
    try:
        loaded = fa.thaw(
            records.seal(KIND, records.VERSION, dataclasses.replace(model, program=program))
        )
    except fa.StorageError:
        return "refused"
    try:
        for exact in None, False:
            posterior = await fa.infer(loaded, OBSERVED, exact=exact, draws=20, seed=0, seconds=2)
            posterior.to_dict()
    except fa.FoersterError:
        return "no answer"
    return "answered"


async def test_mutated_programs_are_refused_or_harmless(fitted, monkeypatch):
    # The network is not under test, and to check or compile it each time would be most of the work.
    monkeypatch.setattr("foerster_async.fitted.files.require_architecture", lambda _: None)
    model, fates = Model.of(fitted), Counter()
    for seed in range(MUTANTS):
        fates[await fate(model, mutated(model.program, np.random.default_rng(seed)))] += 1
    assert min(fates["refused"], fates["answered"]) > MUTANTS / 10


def with_nodes(program, operations, constants, steps):
    """`steps` are kinds with their inputs. Negative inputs count back from the end."""
    table, inputs = program.nodes.tolist(), program.inputs.tolist()
    for kind, *own in steps:
        constant = kind is None
        inputs += [len(program.constants) + i if constant else len(table) + i for i in own]
        table.append([-1 if constant else len(program.operations) + kind, len(own)])
    return dataclasses.replace(
        program,
        operations=(*program.operations, *operations),
        constants=(*program.constants, *constants),
        nodes=np.array(table, np.int32),
        inputs=np.array(inputs, np.int32),
    )


@pytest.mark.parametrize(
    ("operations", "constants", "steps"),
    [
        (
            [("add", {})],
            [np.zeros((10**4, 1)), np.zeros(10**4)],
            [(None, 0), (None, 1), (0, -1, -2)],
        ),
        (
            [("where", {})],
            [np.zeros(10**4, bool), np.array("x" * 10**5)],
            [(None, 0), (None, 1), (0, -2, -1, -1)],
        ),
        ([("add", {})], [np.array("x")], [(None, 0), *[(0, -1, -1)] * 60]),
        (
            [("along", {"function": "diff", "axes": (0,), "shape": (), "kwargs": {"n": 10**12}})],
            [np.zeros(2)],
            [(None, 0), (0, -1)],
        ),
    ],
)
async def test_costly_steps_are_refused_before_they_run(fitted, operations, constants, steps):
    program = with_nodes(stored(fitted.task), operations, constants, steps)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="does not fit"):
            restored(program, fitted.problem)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


async def test_labels_cannot_pass_for_numbers(fitted):
    program = stored(fitted.task)
    huge = ("Categorical", program.sites[2].rule[1], (10**30, 10**31))
    site = dataclasses.replace(program.sites[2], rule=huge, example=np.array(1.0))
    sites = (*program.sites[:2], site, *program.sites[3:])
    with pytest.raises(ValueError, match="types"):
        restored(dataclasses.replace(program, sites=sites), fitted.problem)
