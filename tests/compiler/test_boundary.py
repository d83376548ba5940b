import anyio
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, observe, result, sample, support

SCHEMA = {"t": support.Real(), "x": support.Real(2)}


def plain(rng):
    t = rng.normal()
    return {"t": t, "x": rng.normal(t, 1, 2), "ignored": object()}


async def waiting(rng):
    await anyio.sleep(0)
    return plain(rng)


def batch(rng, count):
    t = rng.normal(size=count)
    return {"t": t, "x": rng.normal(t[:, None], 1, (count, 2))}


async def branching():
    t = yield sample("t", dist.Normal(0, 1))
    if t > 0:
        yield sample("only sometimes", dist.Normal(0, 1))
    yield result({"x": (yield sample(dist.Normal(t, 1), shape=2))})


@pytest.mark.parametrize(
    ("simulator", "options"),
    [
        (plain, {}),
        (waiting, {}),
        (lambda rng: waiting(rng), {}),
        (batch, {"batched": True}),
        (branching, {}),
        (lambda rng: list(plain(rng).values()), {"project": lambda v: {"t": v[0], "x": v[1]}}),
    ],
)
async def test_every_kind_of_boundary_gives_its_law(simulator, options):
    task = fa.boundary(simulator, id="test", schema=SCHEMA, **options)
    bank, again = [await fa.simulate(task, 1500, seed=0) for _ in range(2)]
    assert bank.fingerprint == again.fingerprint
    assert stats.kstest(bank["t"], "norm").pvalue > 0.001
    assert stats.kstest(bank["x"][:, 1] - bank["t"], "norm").pvalue > 0.001


def test_the_graph_is_dense_unless_edges_are_given():
    schema = dict.fromkeys("abc", support.Real())
    assert len(fa.boundary(None, id="test", schema=schema).attention_edges) == 9
    task = fa.boundary(None, id="test", schema=schema, edges=[("a", "b"), ("b", "c")])
    assert task.parents["c"] == {"b"}
    assert len(task.attention_edges) == 7


async def test_fixed_data_never_becomes_training_rows_silently():
    async def simulator():
        t = yield sample("t", dist.Normal(0, 1))
        yield observe("x", dist.Normal(t, 1), [5.0, 5.0])

    with pytest.raises(fa.SimulatorError, match=r"observe\('x'\).*simulate_observed"):
        await fa.simulate(fa.boundary(simulator, id="test", schema=SCHEMA), 5)
    task = fa.boundary(simulator, id="test", schema=SCHEMA, simulate_observed=True)
    assert abs((await fa.simulate(task, 200, seed=0))["x"].mean()) < 0.5


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"t": 0.0}, "no value for 'x'"),
        ({"t": 0.0, "x": [1, 2, 3]}, r"'x' the shape \(3,\)"),
        ({"t": None, "x": [1, 2]}, "'t': expected a finite number, got None"),
        (3.0, "gave float"),
    ],
)
async def test_outputs_that_do_not_fit_the_schema(outputs, message):
    with pytest.raises(fa.FoersterError, match=message):
        await fa.simulate(fa.boundary(lambda rng: outputs, id="test", schema=SCHEMA), 3)


async def test_rows_made_elsewhere():
    task = fa.boundary(None, id="test", schema=SCHEMA, targets=["t"])
    columns = batch(np.random.default_rng(0), 4000)
    frame = pd.DataFrame(
        {"x[1]": columns["x"][:, 1], "t": columns["t"], "x[0]": columns["x"][:, 0]}
    )
    bank = fa.Bank.from_columns(task, frame)
    assert bank.fingerprint == fa.Bank.from_columns(task, columns).fingerprint
    with pytest.raises(ValueError, match="no values for 't'"):
        fa.Bank.from_columns(task, frame.drop(columns="t"))
    with pytest.raises(ValueError, match="'t' is empty or NaN in row 7"):
        fa.Bank.from_columns(task, frame.assign(t=frame["t"].where(frame.index != 7)))
    with pytest.raises(fa.UnsupportedError, match="no simulator"):
        await fa.train(task)

    t = (await fa.infer(await fa.train(task, simulations=bank), {"x": [1, 2]}, draws=9000))["t"]
    assert t.mean() == pytest.approx(1, abs=0.1)
    assert t.std() == pytest.approx(3**-0.5, rel=0.1)


WORDS = ["cold", "mild", "hot"]
VECTORS = dict(zip(WORDS, np.random.default_rng(0).normal(size=(3, 24)), strict=True))


async def reported():
    heat = yield sample("heat", dist.Normal(0, 1))
    yield deterministic("word", WORDS[int(heat > -0.5) + int(heat > 0.5)])


async def encode(word):
    await anyio.sleep(0)
    return VECTORS[word]


def embedded(version):
    schema = {"word": support.Embedding(24, fa.Encoder("words", version, encode))}
    return fa.compile(reported, targets=["heat"], schema=schema)


async def test_text_through_an_async_encoder():
    task = await embedded("1")
    fitted = await fa.train(task, simulations=4000)
    exact = stats.truncnorm(0.5, np.inf)
    heat = (await fa.infer(fitted, {"word": "hot"}, draws=9000, seed=0))["heat"]
    assert abs(heat.mean() - exact.mean()) < 0.15 * exact.std()
    cold, nothing = await fa.infer_many(fitted, {"word": ["cold", None]}, seed=0)
    assert cold["heat"].mean() < -1 < -0.2 < nothing["heat"].mean() < 0.2

    alone = fa.thaw(fa.freeze(fitted))
    with pytest.raises(fa.UnsupportedError, match="needs the encoder 'words'"):
        await fa.infer(alone, {"word": "hot"})
    same = await fa.infer(alone, {"word": VECTORS["hot"]}, draws=9000, seed=0)
    assert np.array_equal(same["heat"], heat)
    with pytest.raises(fa.StorageError, match="version '1'"):
        fa.thaw(fa.freeze(fitted), await embedded("2"))


def test_priors_are_checked_and_belong_to_the_fingerprint():
    schema = {("rate", 0): fa.support.Positive(2), ("rate", 1): fa.support.Positive(2)}

    def with_priors(priors):
        return fa.boundary(
            None, id="rates", schema=schema | {"x": fa.support.Real()}, priors=priors
        )

    task = with_priors({"rate": fa.dist.Exponential(rate=1)})
    assert list(task.boundary.priors) == list(schema)
    others = with_priors(None), with_priors({"rate": fa.dist.Exponential(rate=2)})
    assert task.fingerprint not in [other.fingerprint for other in others]
    for priors, words in [
        ({"rat": fa.dist.Exponential(rate=1)}, "Did you mean 'rate'"),
        ({"rate": fa.dist.Exponential(rate=-1)}, "which needs"),
        ({"rate": fa.dist.Exponential(rate=[1, 2, 3])}, r"shape \(3,\)"),
        ([fa.dist.Exponential(rate=1)], "must map names"),
    ]:
        with pytest.raises(fa.FoersterError, match=words):
            with_priors(priors)


async def test_a_masked_output_is_not_read_without_its_mask():
    def masked(rng):
        return {"t": rng.normal(), "x": np.ma.log([1.0, -1.0])}

    with pytest.raises(fa.FoersterError, match="'x' with masked entries"):
        await fa.simulate(fa.boundary(masked, id="masked", schema=SCHEMA), 2)
