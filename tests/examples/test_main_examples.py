import numpy as np
import pytest
from matplotlib.image import imread

import foerster_async as fa
from examples import coal, influenza, reaction_times, text_reports, theophylline, three_solvers


async def test_influenza(tmp_path, capsys):
    await influenza.main(400, tmp_path / "fit.png")
    betas = [line.split() for line in capsys.readouterr().out.splitlines() if line[:5] == "beta "]
    assert [float(line[1]) for line in betas] == pytest.approx([1.73] * 3, abs=0.25)
    assert imread(tmp_path / "fit.png").std() > 0


@pytest.mark.parametrize(
    ("simulator", "batched"),
    [
        (three_solvers.with_scipy, False),
        (three_solvers.with_diffrax, True),
        (three_solvers.with_gillespie, False),
    ],
)
async def test_three_solvers(simulator, batched):
    posterior = await three_solvers.fit(simulator, simulations=1500, updates=300)
    task = posterior.fitted.task
    assert task.compilation.vectorized == batched
    assert task.parents == {"beta": set(), "gamma": set(), "cases": {"beta", "gamma"}}
    assert posterior["beta"].mean() == pytest.approx(1.0, rel=0.2)
    assert posterior["gamma"].mean() == pytest.approx(0.3, rel=0.2)
    assert np.log(posterior["gamma"]).std() < 0.2


async def test_theophylline_agrees_with_a_long_run_of_nuts(tmp_path):
    posterior, worlds = await theophylline.main(tmp_path / "fit.png")
    draws = np.c_[posterior["typical"], posterior["spread"], posterior["noise"]]
    mean = np.array([0.453, 1.025, 3.469, 0.677, 0.293, 0.162, 0.743])
    sd = np.array([0.197, 0.095, 0.055, 0.146, 0.080, 0.049, 0.056])
    assert posterior.exact and imread(tmp_path / "fit.png").std() > 0
    assert np.abs((draws.mean(0) - mean) / sd).max() < 0.15
    assert draws.std(0) == pytest.approx(sd, rel=0.15)
    # Concentrations are proportional to the dose.
    ratios = worlds["other"][theophylline.CURVE] / worlds.factual[theophylline.CURVE]
    doses = theophylline.TABLE.groupby("subject")["dose"].first()[worlds.labels["subject"]]
    assert ratios.mean((0, 2)) == pytest.approx(theophylline.OTHER_DOSE / doses.to_numpy())


async def test_coal(tmp_path):
    """By quadrature the decline is 1.80 ± 0.25. Its prior is 2 ± 1.15, and the rate's 190 ± 150."""
    quick = {"simulations": 2000, "budget": fa.Budget(updates=100)}
    posterior = await coal.main(tmp_path / "fit.png", **quick)
    assert posterior["rate"].mean() == pytest.approx(393, rel=0.3)
    assert posterior["decline"].mean() == pytest.approx(1.8, abs=0.5)
    assert posterior["decline"].std() < 0.6 and imread(tmp_path / "fit.png").std() > 0


async def test_text_reports():
    cold, mild, hot = [p["temperature"].mean() for p in await text_reports.infer_temperatures(300)]
    assert cold < 16 < mild < 24 < hot


async def test_reaction_times(capsys, monkeypatch):
    monkeypatch.setattr("foerster_async.training.trials.TRIALS", 6000)
    await reaction_times.main(2, 12, 200, 200)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    (spread,) = [float(line[2]) for line in lines if line[:1] == ["delay"]]
    assert spread < 0.2  # which is the prior's
    assert any(line[:1] == ["Learned:"] for line in lines)
