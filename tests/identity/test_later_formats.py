"""Files that formats 2 to 4 wrote under Python 3.11, for a simulator that runs row by row."""

import shutil

import pytest

import foerster_async as fa
from tests.identity.samples import make

MOMENT = fa.Budget(updates=1)


@pytest.fixture(params=["v2", "v3", "v4"])
def kept(tmp_path, request):
    return shutil.copytree(make.FOLDER / request.param, tmp_path / "kept")


async def test_a_store_opens_whole_and_its_model_resumes(kept):
    task = await make.compiled()
    make.RUNS.clear()
    bank = await fa.simulate(task, make.ROWS, store=kept / "store")
    assert len(bank) == make.ROWS > len(make.RUNS)
    fitted = await fa.load(kept / "on-a-bank", task)
    assert (await fa.resume(fitted, simulations=bank, budget=MOMENT)).receipt.updates == 3


async def test_a_changed_value_is_named(kept, monkeypatch):
    monkeypatch.setitem(make.SETTINGS, "offset", 1.001)
    with pytest.raises(fa.StorageError, match="offset"):
        await fa.load(kept / "on-a-bank", await make.compiled())


async def test_the_rows_beside_an_interrupted_checkpoint_are_not_made_again(kept):
    task, path = await make.compiled(), kept / "interrupted"
    make.RUNS.clear()
    await fa.train(task, make.BACKEND, simulations=make.ROWS, budget=MOMENT, checkpoint=path)
    assert len(make.RUNS) < make.ROWS
