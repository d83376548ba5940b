"""The example of a slow solver, at a small budget."""

from examples import slow_solver


async def test_a_few_runs_on_processes_find_the_rod(tmp_path, monkeypatch):
    monkeypatch.setattr("foerster_async.training.focusing.aim.SUBSTITUTES", 200)
    monkeypatch.setattr("foerster_async.training.focusing.aim.FINAL_SUBSTITUTES", 300)
    posterior = await slow_solver.main(tmp_path, simulations=64, seconds=0)
    assert "Only the call" in repr(posterior.fitted.focus)
    for name, truth in ("diffusivity", 0.06), ("loss", 0.4):
        assert abs(posterior[name].mean() - truth) < 3 * posterior[name].std() < truth
