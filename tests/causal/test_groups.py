"""Worlds and predictions for ragged, labelled groups with known inputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, sample
from tests.causal.exact import explaining, identical, untraced, world
from tests.inference.untrained import untrained

LEVEL, DOSE = ("subject", "level"), ("subject", "dose")
TIME, MEAN, Y = (("subject", "reading", site) for site in ("time", "mean", "y"))
TABLE = pd.DataFrame(
    {
        "subject": ["Cy", "Ann", "Bo", "Ann", "Cy", "Cy"],
        "dose": [3.0, 1.0, 2.0, 1.0, 3.0, 3.0],
        "time": [1.0, 1.0, 2.0, 3.0, 2.0, 4.0],
        "y": [3.5, 1.2, 4.4, 3.1, 6.6, 12.5],
    }
)
ABSENT = np.array([[False, False, True], [False, True, True], [False] * 3])
DRAWS = 300


async def reading(level, dose):
    time = yield fa.given("time")
    mean = yield deterministic("mean", level + dose * time)
    yield sample("y", dist.Normal(mean, 0.1))


async def subject(mu):
    dose = yield fa.given("dose")
    level = yield sample("level", dist.Normal(mu, 2))
    yield repeat("reading", reading, level, dose, count=range(1, 5))


async def study():
    mu = yield sample("mu", dist.Normal(0, 1))
    yield repeat("subject", subject, mu, count=range(2, 6))


async def facts_of(simulator, table=TABLE, draws=DRAWS):
    task = await fa.compile(simulator, targets=["mu", LEVEL], design=TABLE, causal=True)
    rng = np.random.default_rng(0)
    latent = {"mu": rng.normal(50, 1, draws), LEVEL: rng.normal([0, 0.2, 0.4], 0.1, (draws, 3))}
    return explaining(task, table, latent)


def assert_close(found, expected):
    assert (found.mask == ABSENT).all()
    difference = (found - expected).filled(0)
    np.testing.assert_allclose(difference, 0, atol=1e-9)


async def test_another_dose_for_all_subjects_or_some(mode):
    facts = await facts_of(mode(study), draws=20)
    y, time = facts[Y], facts[TIME]
    for intervention, doses in [
        (fa.do(10), [10, 10, 10]),
        (fa.do([4, 5, 6]), [4, 5, 6]),
        (fa.do(0, at={"subject": "Bo"}), [1, 0, 3]),
        (fa.do({"Cy": 7, "Ann": 8}), [8, 2, 7]),
        (fa.do(pd.Series({"Cy": 7.0, "Bo": 8.0, "Ann": 9.0})), [9, 8, 7]),
        (fa.shift(1, at={"subject": ["Cy", "Ann"]}), [2, 2, 4]),
        (fa.shift({"Bo": -1}), [1, 1, 3]),
        (fa.do(lambda v: np.full(3, 0 * v["mu"] + 5), at={"subject": slice(1, None)}), [1, 5, 5]),
    ]:
        changed = await world(facts, {"dose": intervention})
        assert (changed[DOSE] == doses).all() and identical(changed[LEVEL], facts[LEVEL])
        assert_close(changed[Y], y + (np.array(doses) - [1, 2, 3])[:, None] * time)
        same = np.equal(doses, [1, 2, 3])
        assert (changed[Y][:, same] == y[:, same]).all()


async def test_readings_are_set_group_by_group(mode):
    facts = await facts_of(mode(study), draws=20)
    dose, time = np.array([[1], [2], [3]]), facts[TIME][0]
    for intervention, times in [
        (fa.do([[5, 6], [7], [8, 9, 10]]), [[5, 6, 0], [7, 0, 0], [8, 9, 10]]),
        (fa.do({"Ann": [5, None], "Bo": 0}), [[5, 3, 0], [0, 0, 0], [1, 2, 4]]),
        (fa.do(0, at={"reading": slice(-1, None)}), [[1, 0, 0], [0, 0, 0], [1, 2, 0]]),
        (fa.do(2 * time), 2 * time.filled(0)),
    ]:
        changed = await world(facts, {TIME: intervention})
        assert_close(changed[Y], facts[Y] + dose * (times - time))
    averaged = await world(facts, {Y: fa.do(lambda v: v[TIME].mean(1, keepdims=True))})
    assert_close(averaged[Y], np.array([[2], [2], [7 / 3]]))


async def test_a_task_with_no_design_takes_that_of_the_observation():
    task = await fa.compile(study, targets=["mu", LEVEL], causal=True)
    posterior = await fa.infer(task, TABLE, draws=100, seed=0)
    worlds = await fa.worlds(task, posterior, {"none": {"dose": fa.do(0)}})
    assert_close(worlds["none"][Y], posterior[Y] - posterior[DOSE][..., None] * posterior[TIME])


async def test_worlds_and_noise_carry_the_labels():
    facts = await facts_of(study)
    abduction = await fa.abduct(facts.model, facts)
    assert list(abduction.noise) == ["mu", LEVEL, Y]
    assert_close(abduction.noise[Y], (facts[Y] - abduction.values[MEAN]) / 0.1)
    worlds = await fa.worlds(facts.model, abduction, {"w": {"mu": fa.shift(1)}})
    assert worlds.labels["subject"] == worlds["w"].labels["subject"] == ["Ann", "Bo", "Cy"]
    summary = worlds["w"].summary([Y])
    assert len(summary) == 6 and summary["subject[reading,y,Bo,0]"].mean == pytest.approx(5.4)
    assert worlds.to_pandas()["subject[level,Cy]"].mean() == pytest.approx(1.4, abs=0.05)
    assert worlds.to_dict()["worlds"]["w"]["subject[reading,y]"][0][1][1:] == [None, None]


@pytest.mark.parametrize(
    ("interventions", "words"),
    [
        ({"dose": fa.do({"Di": 1})}, "no subject 'Di', only Ann, Bo, Cy"),
        ({"dose": fa.do(1, at={"subject": 0})}, "no subject 0"),
        ({"dose": fa.do(1, at={"reading": 0})}, "lies in 'subject'"),
        ({"mu": fa.do(1, at={"subject": "Bo"})}, "lies in no repeat"),
        ({"dose": fa.do(1, at={"subject": slice(5, None)})}, "picks no member"),
        ({"dose": fa.do(1, at={"subject": slice("Bo", None)})}, "counts positions"),
        ({"dose": fa.replace(dist.Normal(0, 1))}, "no noise"),
        ({"time": fa.do({"Bo": [1, 2]})}, "has the shape"),
    ],
)
async def test_bad_interventions(interventions, words):
    with pytest.raises(fa.FoersterError, match=words):
        await world(await facts_of(study, draws=5), interventions)


async def test_replicates_keep_each_subjects_level_and_readings(mode):
    facts = await facts_of(mode(study))
    found = await fa.predictive(facts, seed=0)
    assert list(found) == [Y] and found.labels["subject"] == ["Ann", "Bo", "Cy"]
    errors = found[Y] - facts[LEVEL][..., None] - facts[DOSE][..., None] * facts[TIME]
    assert (errors.mask == ABSENT).all()
    assert stats.kstest(errors.compressed() / 0.1, "norm").pvalue > 1e-3


async def test_new_times_for_known_subjects_and_a_new_one(mode):
    facts = await facts_of(mode(study))
    new = pd.DataFrame({"subject": ["Di"] * 6 + ["Cy"], "time": [*range(6), 9.0]})
    with pytest.raises(ValueError, match=r"no value of .*'dose'.* for subject 'Di'"):
        await fa.predictive(facts, given=new)
    found = await fa.predictive(facts, given=new.assign(dose=[5.0] * 6 + [None]), seed=0)
    assert fa.plots.band(found, Y, x="time").axes[1].get_xlim()[1] >= 5
    assert found.labels["subject"] == ["Cy", "Di"] and found[Y].shape == (DRAWS, 2, 6)
    assert identical(found[LEVEL][:, 0], facts[LEVEL][:, 2]) and found[Y].mask[:, 0, 1:].all()
    np.testing.assert_allclose(found[MEAN][:, 0, 0], facts[LEVEL][:, 2] + 27)
    np.testing.assert_allclose(found[MEAN][:, 1], found[LEVEL][:, 1:] + 5 * np.arange(6))
    assert stats.kstest((found[LEVEL][:, 1] - facts["mu"]) / 2, "norm").pvalue > 1e-3


async def test_one_grid_or_one_value_holds_for_all_subjects():
    facts, grid = await facts_of(study), np.arange(7.0)
    for given, doses in [
        ({"time": grid}, [1, 2, 3]),
        ({"time": grid, "dose": 10}, [10, 10, 10]),
        ({"time": grid, "dose": [4, 5, 6]}, [4, 5, 6]),
    ]:
        found = await fa.predictive(facts, given=given)
        assert found.labels["subject"] == ["Ann", "Bo", "Cy"]
        np.testing.assert_allclose(found[MEAN], facts[LEVEL][..., None] + np.outer(doses, grid))
    found = await fa.predictive(facts, given={"subject": ["Bo"], "dose": [0.0]})
    assert identical(found[MEAN], facts[LEVEL][:, 1:2, None])
    with pytest.raises(ValueError, match="'mu' is not one"):
        await fa.predictive(facts, given={"mu": 0.0})


async def test_a_loaded_model_predicts_what_the_trained_one_does():
    fitted, found = await untrained(study, rows=50, targets=["mu", LEVEL], design=TABLE), []
    for model in fitted, fa.thaw(fa.freeze(fitted)):
        posterior = await fa.infer(model, TABLE, draws=20, seed=0, exact=False)
        found.append((await fa.predictive(posterior, given={"time": [1.0, 9.0]}, seed=0))[Y])
    assert found[0].shape == (20, 3, 2) and identical(*found)


async def test_a_latent_value_is_drawn_again_where_its_inputs_have_changed():
    async def patient(slope):
        dose = yield fa.given("dose")
        level = yield sample("level", dist.Normal(slope * dose, 0.01))
        yield sample("y", dist.Normal(level, 1))

    async def trial():
        slope = yield sample("slope", dist.Normal(0, 1))
        yield repeat("patient", patient, slope, count=range(1, 5))

    table = pd.DataFrame({"patient": ["a", "b"], "dose": [1.0, 2.0], "y": [0.0, 0.0]})
    task = await fa.compile(trial, design=table)
    facts = explaining(task, table, {"slope": [3] * 9, ("patient", "level"): [[7, 8]] * 9})
    found = await fa.predictive(facts, given=table.assign(dose=[1.0, 10.0]))
    assert (found["patient", "level"][:, 0] == 7).all()
    np.testing.assert_allclose(found["patient", "level"][:, 1], 30, atol=0.1)


async def test_three_levels_with_labels_and_vectors_as_inputs():
    async def pupil(mean):
        sex, scores = (yield fa.given("sex")), (yield fa.given("past"))
        yield sample("y", dist.Normal(mean + {"f": 1.0, "m": 0.0}[sex] + scores.sum(), 0.001))

    async def room(mean):
        yield repeat("pupil", pupil, (yield sample("own", dist.Normal(mean, 1))), count=range(1, 3))

    async def school(mean):
        yield repeat("room", room, mean, count=range(1, 3))

    async def country():
        yield repeat("school", school, (yield fa.given("mean")), count=range(1, 3))

    table = pd.DataFrame({"school": [1, 1, 1, 2], "room": list("xxyx"), "sex": list("fmfm")})
    table = table.assign(
        **{"past[0]": [1.0, 2, 3, 4], "past[1]": 1.0, "y": [3.0, 3, 5, 5], "mean": 0}
    )
    task, y = await fa.compile(country, design=table, causal=True), ("school", "room", "pupil", "y")
    facts = explaining(task, table, {("school", "room", "own"): np.zeros((2, 2, 2))})
    for interventions, expected in [
        ({"sex": fa.do({1: {"x": ["m", "f"]}})}, [2, 4, 5, 5]),
        ({"past": fa.do({2: [9, 9]})}, [3, 3, 5, 18]),
        ({"own": fa.shift(1, at={"room": "x"})}, [4, 4, 5, 6]),
        ({"mean": fa.shift(2)}, [5, 5, 7, 7]),
    ]:
        np.testing.assert_allclose((await world(facts, interventions))[y][0].compressed(), expected)
    found = await fa.predictive(facts, given={"sex": "f", "past": [0, 0]})
    assert found.labels["room"] == [["x", "y"], ["x"]]
    np.testing.assert_allclose(found[y].compressed(), 1, atol=0.01)


async def test_a_second_simulator_sees_only_the_readings_that_exist():
    async def total(draw):
        yield deterministic("total", draw[Y].sum())

    found = await fa.predictive(await facts_of(study, draws=20), total)
    np.testing.assert_allclose(found["total"], TABLE["y"].sum())


async def test_simulation_of_groups_is_the_same_on_an_executor_and_from_a_store(tmp_path):
    task = await fa.compile(untraced(study), design=TABLE)
    plain = await fa.simulate(task, 12, seed=0)
    with ThreadPoolExecutor(2) as threads:
        await fa.simulate(task, 6, seed=0, executor=threads, store=tmp_path)
    resumed = await fa.simulate(task, 12, executor="processes", concurrency=1, store=tmp_path)
    assert resumed.fingerprint == plain.fingerprint
    batched = await fa.simulate(await fa.compile(study, design=TABLE), 12, seed=0)
    np.testing.assert_allclose(batched[Y], plain[Y], atol=1e-9)
    with pytest.raises(fa.StorageError, match=r"for \(5,\) members, and this task has \(3,\)"):
        await fa.simulate(task.resized({"subject": 3}), 12, store=tmp_path)
