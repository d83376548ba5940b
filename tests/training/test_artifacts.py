import dataclasses
import enum
import json
import os
import sys
import tracemalloc
from collections import Counter

import anyio
import msgpack
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foerster_async as fa
from examples.benchmarks import deployment
from examples.benchmarks.deployment import ROOT, fate, mutated, sealed
from foerster_async import dist, sample
from foerster_async.runtime import records
from tests.training.samples import make

MOMENT = fa.Budget(updates=2)


def kept(name):
    return (make.FOLDER / f"{name}.msgpack").read_bytes()


def payload_of(data):
    return msgpack.unpackb(msgpack.unpackb(data)["payload"])


def holds_all_of(new, old):
    """A later format may add fields to a record, and must change nothing else."""
    if isinstance(old, dict):
        return all(key in new and holds_all_of(new[key], item) for key, item in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds_all_of, new, old))
    return new == old


def assert_same_draws(found, name):
    """Up to rounding, which differs between machines and releases of JAX."""
    for draws, expected in zip(
        found, json.loads((make.FOLDER / f"{name}.json").read_text()), strict=True
    ):
        assert draws.keys() - {"wait"} == expected.keys() - {"wait"}
        for key, values in draws.items():
            assert values == (
                expected[key] if key == "kind" else pytest.approx(expected[key], abs=0.02, rel=0.02)
            )


@pytest.mark.parametrize("name", make.KEPT)
async def test_kept_artifacts_open_and_draw_as_they_did(name):
    alone, joined = fa.thaw(kept(name)), fa.thaw(kept(name), await make.compiled())
    for fitted in alone, joined:
        assert fitted.assessment == fa.Assessment(True, {"note": ["kept", 1.5]})
        new, old = payload_of(fa.freeze(fitted)), payload_of(kept(name))
        for part in "scaling", "outcome", "receipt", "provenance", "notes":
            assert holds_all_of(new[part], old[part])
        assert new["detector"] == (
            old.get("detector") or old["familiar"] | {"type": "NoveltyDetector"}
        )
        assert holds_all_of(new["problem"]["schema"], old["problem"]["schema"])
        parameters = [pair for pair in old["state"]["pairs"] if "/" in pair[0]]
        assert new["state"]["pairs"] == parameters
        assert_same_draws(await make.draws(fitted), name)
    posterior = await fa.infer(joined, {}, draws=5, exact=False)
    np.testing.assert_allclose(posterior["wait"], 1 / posterior["rate"])


async def test_a_gsdm_of_format_3_has_no_denoiser_and_resumes():
    fitted = fa.thaw(fa.freeze(fa.thaw(kept("gsdm-3"))), await make.compiled())
    assert fitted.backend == fa.backends.GSDM(width=8, layers=1, denoiser_width=0, pilot=False)
    assert (await fa.resume(fitted, budget=MOMENT)).receipt.updates == fitted.receipt.updates + 2


async def test_a_file_of_format_1_has_no_program():
    posterior = await fa.infer(fa.thaw(kept("flow-1")), {}, draws=5)
    assert not posterior.exact
    with pytest.raises(fa.UnsupportedError, match=r"'wait' needs the simulator"):
        posterior["wait"]


async def test_a_kept_program_gives_exact_answers():
    posterior = await fa.infer(fa.thaw(kept("flow-2")), {"events": 3}, draws=4000, seed=0)
    assert posterior.exact
    assert (posterior["rate"].mean(), posterior["rate"].var()) == pytest.approx((3, 1.5), rel=0.08)
    np.testing.assert_allclose(posterior["wait"], 1 / posterior["rate"])


DRAWS = """
import anyio, json, sys
import foerster_async as fa

async def main():
    posterior = await fa.infer(await fa.load(sys.argv[1]), {"events": 3}, draws=50, seed=4)
    print(json.dumps([repr(list(posterior)), posterior["state"].tolist()]))

anyio.run(main)
"""


async def test_a_new_process_gives_the_same_names_and_draws():
    path = make.FOLDER / "flow-1.msgpack"
    done = await anyio.run_process([sys.executable, "-c", DRAWS, str(path)], cwd=ROOT, stderr=None)
    posterior = await fa.infer(await fa.load(path), {"events": 3}, draws=50, seed=4, exact=False)
    assert ("state", 1) in list(posterior)
    assert json.loads(done.stdout) == [repr(list(posterior)), posterior["state"].tolist()]


async def test_saving_changes_no_draw(gaussian_task, backend, tmp_path):
    fitted = await fa.train(gaussian_task, backend, budget=MOMENT)
    await fa.save(fitted, str(tmp_path / "new folder" / "model"))
    loaded = await fa.load(tmp_path / "new folder" / "model")
    before, after = [
        await fa.infer(model, {"y": 1.0}, seed=3, exact=False) for model in (fitted, loaded)
    ]
    assert before.to_dict() == after.to_dict()
    assert (loaded.receipt, loaded.backend) == (fitted.receipt, fitted.backend)


async def test_damage_is_refused_by_name(brief, tmp_path):
    data, path = fa.freeze(brief), tmp_path / "shipped"
    payload = msgpack.unpackb(data)["payload"]
    assert sealed(payload, records.VERSION) == data
    for damaged, words in (
        (data[:-9] + bytes([data[-9] ^ 4]) + data[-8:], "checksum"),
        (data.replace(b"version", b"version\xcc", 1), "checksum"),
        (data[: len(data) // 2], "truncated"),
        (data + b"\0", "damaged"),
        (b"", "truncated"),
        (sealed(payload, version=99), "version 99, newer"),
        (sealed(payload, version=0), "header"),
        (records.seal("bank", 7, ()), "'bank', not a model"),
        (sealed(b"\xdd\x7f\xff\xff\xff" * 1000), "damaged"),
        (sealed(b"\x91" * 5000 + b"\xc0"), "damaged"),
        (sealed(msgpack.packb(msgpack.ExtType(1, b"code"))), "damaged"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(fa.StorageError, match=f"shipped.*{words}"):
            await fa.load(path)


async def test_what_is_not_a_model_file_is_refused_unread(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no file at .*absent") as caught:
        await fa.load(tmp_path / "absent")
    assert isinstance(caught.value, fa.StorageError)
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**31)
    for name, words in ("", "folder"), ("pipe", "device"), ("huge", "limit of 1,024 MiB"):
        with pytest.raises(fa.StorageError, match=words):
            await fa.load(tmp_path / name)
    with pytest.raises(TypeError, match="use load"):
        fa.thaw(str(tmp_path))


@pytest.mark.parametrize("name", ["flow-1", "gsdm-1"])
async def test_mutations_are_refused_or_well_formed(name):
    artifact, fates = kept(name), Counter()
    for seed in range(600):
        fates[seed % 2, await fate(mutated(artifact, seed), draw=name.startswith("flow"))] += 1
    assert fates[0, "refused"] == 300 and min(fates[1, "refused"], fates[1, "loaded"]) > 10


def test_a_claimed_size_allocates_nothing():
    tree = payload_of(kept("flow-1"))
    tree["problem"]["schema"]["pairs"][1][1]["support"]["shape"] = [900_000]
    data = sealed(msgpack.packb(tree))
    tracemalloc.start()
    with pytest.raises(fa.StorageError, match="size"):
        fa.thaw(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * len(data) + 2**21


def through_a_file(checks):
    data = records.seal("test", 1, fa.Assessment(None, checks))
    return records.read(records.unseal(data, "test", 1, "It"), fa.Assessment, "It").checks


KEYS = st.sampled_from(["type", "dtype", "pairs", "list", "integer", "\ud800"])
SCALARS = st.none() | st.booleans() | st.floats(allow_nan=False) | st.binary() | st.text() | KEYS
SCALARS |= st.integers(-(2**130), 2**130) | st.complex_numbers(allow_nan=False)
HASHABLE = SCALARS | st.tuples(SCALARS, SCALARS) | st.frozensets(SCALARS, max_size=2)
PLAIN = st.recursive(
    HASHABLE | st.sets(HASHABLE, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(HASHABLE, inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(PLAIN)
def test_plain_data_comes_back_equal(checks):
    back = through_a_file(checks)
    assert back == checks and type(back) is type(checks)


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint64, np.float16, ">f8", complex, str, object]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_arrays_keep_their_shape_and_kind(dtype, shape):
    array = np.arange(np.prod(shape), dtype=int).reshape(shape).astype(dtype).T
    back = through_a_file({"a": array})["a"]
    assert (back.shape, back.dtype.kind, back.tolist()) == (
        array.shape,
        array.dtype.kind,
        array.tolist(),
    )


def test_other_data_comes_back_as_its_plain_form():
    import jax.numpy as jnp

    large = np.arange(records.PIECE // 4)
    checks = [np.float32(0.5), jnp.ones(2), pd.DataFrame({"a": [4]}), fa.Stage(1, 2.0), large, os]
    expected = [0.5, np.ones(2), {"a": {0: 4}}, {"type": "Stage", "updates": 1, "rate": 2.0}]
    np.testing.assert_equal(through_a_file(checks), [*expected, large, str(os)])


async def test_the_deepest_data_that_validates_also_loads(brief):
    checks, fitted = [], brief
    with pytest.raises(fa.StorageError, match="deep"):
        while True:
            checks = {"a": checks}
            fitted = await fa.validate(brief, lambda _, c=checks: fa.Assessment(True, c))
    assert fa.thaw(fa.freeze(fitted)).assessment == fitted.assessment


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Grade(enum.IntEnum):
    LOW = 3
    HIGH = 5


@dataclasses.dataclass(frozen=True)
class Site:
    number: int

    def __str__(self):
        return "site"


@pytest.mark.parametrize(
    ("labels", "plain"),
    [
        (list(Colour), {"Colour.RED", "Colour.BLUE"}),
        (list(Grade), {3, 5}),
        ([Site(1), Site(2)], {"site (0)", "site (1)"}),
        ([None, "none"], {None, "none"}),
    ],
)
async def test_labels_come_back_with_the_task(labels, plain):
    async def simulator(labels):
        label = yield sample("label", dist.Categorical([1, 1], values=labels))
        yield sample("x", dist.Normal(1.0 if label == labels[0] else 0.0, 1))

    task = await fa.compile(simulator, args=(labels,), targets=["label"])
    data = fa.freeze(await fa.train(task, simulations=100, budget=MOMENT))
    alone, joined = [
        (await fa.infer(fa.thaw(data, t), {}, exact=False))["label"].tolist() for t in (None, task)
    ]
    assert set(alone) == plain
    assert all(any(label is own for own in labels) for label in joined)
    bank = await fa.simulate(task, 20, seed=1)
    check = fa.checks.calibration(simulations=bank)
    # Without a program, which not every label can be stored in, neither has a density to check.
    without = dataclasses.replace(fa.thaw(data), program=None)
    unbatched = dataclasses.replace(
        fa.thaw(data, task), task=dataclasses.replace(task, program=None)
    )
    assert await check(without) == await check(unbatched)


async def test_a_simulator_without_a_source_file_saves_and_loads(tmp_path):
    source = """
async def typed():
    z = yield sample("z", dist.Normal(0, 1))
    x = yield sample("x", dist.Normal(z, 1))
    yield sample("y", dist.Normal(2 * x + z, {}))
"""

    async def compiled(noise):
        exec(source.format(noise), cell := {"sample": sample, "dist": dist})
        return await fa.compile(cell["typed"], targets=["z"])

    await fa.train(await compiled(1), budget=MOMENT, checkpoint=tmp_path / "model")
    loaded = await fa.load(tmp_path / "model", await compiled(1))
    assert (await fa.resume(loaded, budget=MOMENT)).receipt.updates == 4
    with pytest.raises(fa.StorageError, match="another task"):
        await fa.load(tmp_path / "model", await compiled(2))


async def test_an_encoder_needs_the_task_and_the_same_version():
    def task(version):
        encoder = fa.Encoder("length", version, lambda text: [len(text), 1.0])
        schema = {"z": fa.support.Real(), "text": fa.support.Embedding(2, encoder=encoder)}

        def simulator(rng):
            return {"z": (z := rng.random()), "text": "a" * int(9 * z)}

        return fa.boundary(simulator, id="texts", schema=schema, targets=["z"])

    data = fa.freeze(await fa.train(task("1"), simulations=50, budget=MOMENT))
    assert (await fa.infer(fa.thaw(data, task("1")), {"text": "aaa"}, exact=False)).draws == 1000
    with pytest.raises(fa.UnsupportedError, match="encoder 'length'"):
        await fa.infer(fa.thaw(data), {"text": "aaa"}, exact=False)
    with pytest.raises(fa.StorageError, match=r"version '1'.*version '2'"):
        fa.thaw(data, task("2"))


def test_an_artifact_is_not_tied_to_an_accelerator(brief):
    def on(device):
        backend = dataclasses.replace(brief.backend, device=device)
        return fa.freeze(dataclasses.replace(brief, backend=backend))

    assert [fa.thaw(on(device)).backend.device for device in ("gpu:1", "cpu")] == [None, "cpu"]
    assert fa.thaw(on("gpu"), device="cpu").backend.device == "cpu"
    with pytest.raises(ValueError, match="not there"):
        fa.thaw(on(None), device="tpu:9")


async def test_a_class_of_the_users_own_is_refused_when_saving(gaussian_task, tmp_path):
    class Mine(fa.backends.Flow):
        pass

    with pytest.raises(fa.UnsupportedError, match="Mine cannot be saved"):
        await fa.train(gaussian_task, Mine(), checkpoint=tmp_path / "model")


async def test_the_benchmark_runs(capsys):
    small = "--parts calibrations mutations --repetitions 1 --mutations 20"
    await deployment.main(deployment.parse(small.split()))
    printed = capsys.readouterr().out
    assert "narrow sampler: 1 of 1" in printed and "0 loaded (none)" in printed
