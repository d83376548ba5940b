"""Files that format 1 wrote under Python 3.11, for a simulator that runs row by row."""

import shutil

import msgpack
import pytest

import foerster_async as fa
from tests.identity.samples import make, make_unbounded

MOMENT = fa.Budget(updates=1)


@pytest.fixture
def kept(tmp_path):
    return shutil.copytree(make.FOLDER / "v1", tmp_path / "kept")


def version_of(store):
    return msgpack.unpackb((store / "rows" / "header").read_bytes())["version"]


async def test_a_store_opens_whole_and_takes_the_new_format_when_it_grows(kept, monkeypatch):
    task, store = await make.compiled(), kept / "store"
    make.RUNS.clear()
    bank = await fa.simulate(task, make.ROWS, store=store)
    assert len(make.RUNS) < make.ROWS and version_of(store) == 1
    more = await fa.simulate(task, make.ROWS + 1, store=store)
    assert version_of(store) == 4
    assert more["counts"][:-1].tolist() == bank["counts"].tolist()
    assert more.fingerprint == (await fa.simulate(task, make.ROWS + 1, store=store)).fingerprint
    monkeypatch.setitem(make.SETTINGS, "offset", 1.001)
    with pytest.raises(fa.StorageError, match="offset"):
        await fa.simulate(await make.compiled(), 1, store=store)


async def test_a_store_is_refused_if_its_rows_no_longer_replay(kept, monkeypatch):
    monkeypatch.setitem(make.SETTINGS, "offset", 9.0)
    with pytest.raises(fa.StorageError, match="site 'counts' takes other values"):
        await fa.simulate(await make.compiled(), make.ROWS, store=kept / "store")


async def test_other_arguments_are_refused(kept):
    other = await fa.compile(make.simulator, args=((1, 2, 5),), targets=["rate"])
    with pytest.raises(fa.StorageError, match="another task"):
        await fa.load(kept / "on-a-bank", other)


async def test_a_model_resumes_on_its_bank_and_is_saved_anew(kept):
    task = await make.compiled()
    bank = await fa.simulate(task, make.ROWS, store=kept / "store")
    fitted = fa.thaw(fa.freeze(await fa.load(kept / "on-a-bank", task)), task)
    assert (await fa.resume(fitted, simulations=bank, budget=MOMENT)).receipt.updates == 3
    with pytest.raises(ValueError, match="has seen this bank"):
        await fa.checks.calibration(simulations=bank)(await fa.load(kept / "on-a-bank"))


async def test_the_rows_beside_an_interrupted_checkpoint_are_not_made_again(kept):
    task, path = await make.compiled(), kept / "interrupted"
    make.RUNS.clear()
    await fa.train(task, make.BACKEND, simulations=make.ROWS, budget=MOMENT, checkpoint=path)
    assert len(make.RUNS) < make.ROWS
    assert not path.with_suffix(".rows").exists()


async def test_files_open_whose_sites_have_gained_bounds_since(kept):
    task = await make_unbounded.compiled(0.0)
    assert isinstance(task.schema["angle"].support, fa.support.Circular)
    assert len(await fa.simulate(task, make.ROWS + 1, store=kept / "angles-0")) == make.ROWS + 1
    models = [await fa.load(kept / "unbounded", given) for given in (None, task)]
    alone, joined = [await fa.infer(m, {"x": 1.0}, draws=5, seed=0, exact=False) for m in models]
    for name in "angle", "variance", "pair":
        assert alone[name].tolist() == joined[name].tolist()


async def test_angles_that_were_not_wrapped_are_not_mixed_with_wrapped_ones(kept):
    with pytest.raises(fa.StorageError, match="another task"):
        await fa.simulate(await make_unbounded.compiled(3.0), make.ROWS, store=kept / "angles-3")
