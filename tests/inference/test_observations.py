import dataclasses
import io
import json

import anyio
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import foerster_async as fa
from foerster_async import deterministic, dist, sample


async def survey():
    dose = yield sample("dose", dist.Uniform(0, 2))
    t = yield sample("t", dist.Normal(0, 1))
    yield deterministic("twice", 2 * t)
    yield sample("x", dist.Normal(t + dose, 1), shape=3)
    yield sample("k", dist.Poisson(3))
    yield sample("colour", dist.Categorical([1, 1], values=["red", "\x1b[2Jblue"]))
    yield sample("shares", dist.Dirichlet([2, 2, 2]))
    for i in range(2):
        for j in range(2):
            yield sample(("grid", i, j), dist.Normal(t, 1))


@pytest.fixture(scope="module")
def fitted():
    async def make():
        task = await fa.compile(survey, targets=["t"], known_inputs=["dose"])
        return await fa.train(task, budget=fa.Budget(updates=30))

    return anyio.run(make)


async def draws_of_t(fitted, observed, **options):
    return (await fa.infer(fitted, {"dose": 1} | observed, draws=50, seed=0, **options))["t"]


@pytest.mark.parametrize(
    ("observed", "words"),
    [
        ({"x": [1, np.nan, 2]}, ["'x'", "NaN", "nan='missing'"]),
        ({"x": [1, np.inf, 2]}, ["'x'", "finite", "inf"]),
        ({"X": [1, 2, 3]}, ["'X'", "Did you mean 'x'"]),
        ({"x": np.zeros(5)}, ["'x'", "(3,)", "(5,)"]),
        ({"x": np.zeros((3, 1))}, ["'x'", "(3,)", "(3, 1)"]),
        ({"x": 1.0}, ["'x'", "(3,)", "()"]),
        ({"x": [1, [2, 3], 4]}, ["'x'", "shapes"]),
        ({"x": ["1", 2, 3]}, ["'x'", "'1'", "Convert text"]),
        ({"k": 2.5}, ["'k'", "whole number", "2.5"]),
        ({"k": -1}, ["'k'", "from 0", "-1"]),
        ({"colour": "green"}, ["'colour'", "'red'", "'green'"]),
        ({"shares": [0.5, 0.5, 0.5]}, ["'shares':", "sum to 1", "got [0.5, 0.5, 0.5]"]),
        ({"shares": [0.5, 0.5, None]}, ["'shares'", "whole"]),
        ({"grid": [1, 2, 3, 4, 5]}, ["'grid'", "(2, 2)", "(5,)"]),
        ({"x": [1, 2, 3], "x[0]": 1}, ["x", "twice"]),
        ({"t": 0.0}, ["'t'", "target"]),
        ({"twice": 0.0}, ["'twice'", "computed"]),
        ({"dose": None}, ["'dose'", "known input"]),
        ({"dose": 3}, ["'dose'", "0.0 to 2.0", "3"]),
    ],
)
async def test_bad_observation(fitted, observed, words):
    with pytest.raises(fa.FoersterError) as caught:
        await draws_of_t(fitted, observed)
    assert isinstance(caught.value, ValueError | TypeError)
    for word in words:
        assert word in str(caught.value)


@pytest.mark.parametrize(
    "forms",
    [
        [
            {"x": form, "k": k}
            for form, k in [
                ([1, 2, 3], 4),
                ((1.0, 2.0, 3.0), 4.0),
                (np.array([1, 2, 3], np.int8), np.uint8(4)),
                (jnp.array([1.0, 2.0, 3.0]), jnp.array(4)),
                (pd.Series([1, 2, 3], dtype="Int64"), np.array(4.0, np.float32)),
                ([np.float32(1), np.array(2), jnp.array(3)], 4),
            ]
        ],
        [
            {"x": [1, None, 3]},
            {"x": [1, pd.NA, 3], "k": None, "shares": None},
            {"x": np.ma.masked_array([1, np.inf, 3], [0, 1, 0]), "k": np.ma.masked},
            {"x": pd.Series([1, None, 3], dtype="Float64")},
            {"x": pd.array([1, None, 3], dtype="Int64")},
            {"x[2]": 3, ("x", 0): 1},
        ],
        [
            {"grid": [[1, None], [3, 4]]},
            {("grid", 0, 0): 1, ("grid", 1): [3, 4]},
            {"grid[0,0]": 1, "grid": [None, [3, 4]]},
            {"grid": {0: {0: 1}, 1: [3, 4]}},
        ],
    ],
)
async def test_every_form_of_one_observation_gives_the_same_draws(fitted, forms):
    first, *others = [await draws_of_t(fitted, form) for form in forms]
    assert not np.array_equal(first, await draws_of_t(fitted, {}))
    for other in others:
        assert np.array_equal(other, first)


async def test_nan_is_a_gap_on_request(fitted):
    gap = await draws_of_t(fitted, {"x": [1, None, 3]})
    nan = {"x": [1, np.nan, 3], "k": np.nan, "colour": np.nan}
    assert np.array_equal(gap, await draws_of_t(fitted, nan, nan="missing"))


CLEAN = [
    {"dose": 1, "x": [1, None, 3], "k": 2, "colour": "red"},
    {"dose": 0.5, "x": [None, 2, 0]},
]
CSV = "k,x[2],colour,dose,x[0],x[1]\n2,3,red,1,1,\n,0,,0.5,,2\n"


async def test_every_form_of_a_table_gives_the_same_draws(fitted):
    async def draws(table, **options):
        return [p["t"] for p in await fa.infer_many(fitted, table, draws=20, seed=0, **options)]

    clean = await draws(CLEAN)
    columns = {name: [row.get(name) for row in CLEAN] for name in CLEAN[0]}
    plain = pd.read_csv(io.StringIO(CSV))
    assert np.array_equal(clean, await draws(columns))
    assert np.array_equal(clean, await draws(iter(CLEAN)))
    assert np.array_equal(clean, await draws(plain.convert_dtypes()))
    assert np.array_equal(clean, await draws(plain, nan="missing"))
    assert np.array_equal(clean, await draws(pd.DataFrame(CLEAN), nan="missing"))
    with pytest.raises(ValueError, match=r"'k' in row 1 has NaN.*nan='missing'"):
        await draws(plain)
    with pytest.raises(ValueError, match=r"unknown name 'id'.*leave it out"):
        await draws(plain.convert_dtypes().assign(id=["a", "b"]))
    with pytest.raises(ValueError, match="different lengths"):
        await draws(columns | {"k": [1]})
    assert await draws([]) == []


async def test_each_row_of_a_batch_has_its_own_slot(gaussian_fitted):
    posteriors = await fa.infer_many(gaussian_fitted, {"x": [-2, 2] * 300}, draws=2000, seed=0)
    means = np.array([posterior["z"].mean() for posterior in posteriors])
    np.testing.assert_allclose(means, [-1, 1] * 300, atol=0.12)
    assert [means[::2].mean(), means[1::2].mean()] == pytest.approx([-1, 1], abs=0.1 * 0.5**0.5)
    assert len(set(means)) == len(posteriors) == 600
    assert posteriors[-1]["z"].mean() == posteriors[598:][1]["z"].mean() == means[-1]


async def test_seeds(gaussian_fitted):
    async def draws(seed):
        return (await fa.infer(gaussian_fitted, {"x": 1}, seed=seed))["z"].tolist()

    assert await draws(1) == await draws(1) != await draws(2)
    assert await draws(None) != await draws(None)


async def test_what_a_posterior_shows(fitted):
    posterior = await fa.infer(fitted, {"dose": 1, "x": [1, None, 3], "k": 2}, draws=7, exact=False)
    assert list(posterior)[:3] == ["t", "x", "colour"]
    assert np.array_equal(posterior["twice"], 2 * posterior["t"])
    assert posterior["grid"].shape == (7, 2, 2)
    assert (posterior["x"][:, [0, 2]] == [1, 3]).all()
    np.testing.assert_allclose(posterior["shares"].sum(1), 1)
    assert posterior.log_marginal is None
    assert posterior.diagnostics["deployment_status"] == "unvalidated"

    summary = posterior.summary()
    assert summary["t"].sd == pytest.approx(posterior["t"].std())
    assert summary["x", 1].q95 == pytest.approx(np.quantile(posterior["x"][:, 1], 0.95))
    assert "x[0]" not in summary
    assert "\x1b" not in repr(posterior)
    assert json.loads(json.dumps(posterior.to_dict()))["draws"]["t"] == posterior["t"].tolist()
    assert json.loads(json.dumps(summary.to_dict()))["t"]["mean"] == summary["t"].mean
    assert posterior.to_pandas()["grid[1,0]"].tolist() == posterior["grid", 1, 0].tolist()


async def test_targets_narrow_what_is_shown(fitted):
    posterior = await fa.infer(fitted, {"dose": 1}, targets=["t", "grid"])
    assert "x" not in posterior
    assert "grid" in posterior
    with pytest.raises(KeyError, match="left out by targets"):
        posterior["x"]
    with pytest.raises(fa.FoersterError, match="Did you mean 'grid'"):
        posterior["gird"]


async def test_derived_values_need_the_simulator_or_its_stored_program(fitted):
    loaded = fa.thaw(fa.freeze(fitted))
    for exact in None, False:
        posterior = await fa.infer(loaded, {"dose": 1}, exact=exact)
        assert np.array_equal(posterior["twice"], 2 * posterior["t"])
    posterior = await fa.infer(dataclasses.replace(loaded, program=None), {"dose": 1})
    assert "twice" not in posterior
    with pytest.raises(fa.UnsupportedError, match=r"'twice' needs the simulator.*task="):
        posterior["twice"]


async def test_listed_conditionings_refuse_others(gaussian_task):
    task = await fa.compile(gaussian_task.simulator, targets="z", conditionings=[{"x"}, {"x", "y"}])
    fitted = await fa.train(task, budget=fa.Budget(updates=400))
    assert (await fa.infer(fitted, {"x": 1}, seed=0))["z"].mean() == pytest.approx(0.5, abs=0.1)
    with pytest.raises(ValueError, match=r"trained only for.*has 'y'"):
        await fa.infer(fitted, {"y": 1})


@pytest.mark.parametrize(
    "options", [{"draws": 0}, {"draws": 2.5}, {"draws": 10**12}, {"seed": -1}, {"nan": "skip"}]
)
async def test_bad_options(gaussian_fitted, options):
    with pytest.raises(fa.FoersterError, match=next(iter(options))):
        await fa.infer(gaussian_fitted, {}, **options)


async def test_a_forgotten_await_is_named(gaussian_task):
    forgotten = fa.train(gaussian_task)
    with pytest.raises(TypeError, match="`await` is missing"):
        await fa.infer(forgotten, {})
    forgotten.close()


async def test_arviz_gets_stacked_stems_and_the_observed_data(fitted):
    posterior = await fa.infer(fitted, {"dose": 1, "x": [1, None, 3], "grid[0,0]": 2}, draws=7)
    exported = posterior.to_arviz()
    assert exported.predictions["grid"].dims == ("chain", "draw", "grid_dim_0", "grid_dim_1")
    assert np.array_equal(exported.predictions["grid"][0], posterior["grid"])
    assert np.array_equal(exported.observed_data["x"], [1, np.nan, 3], equal_nan=True)
