"""Foerster's three experiments at a small budget, and the comparison with the peers."""

import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from examples import gaussian, interventions, state_space
from examples.benchmarks import calls, comparison, large
from examples.benchmarks.runs import Runs


def numbers(line):
    return [float(text) for text in re.findall(r"-?\d+\.\d+", line)]


async def test_gaussian(capsys):
    await gaussian.main(5)
    exact, here, _ = numbers(capsys.readouterr().out.splitlines()[-1].replace("1,", "1.0,"))
    assert here == pytest.approx(exact, abs=0.15)


async def test_interventions(capsys):
    await interventions.main(100)
    found = [numbers(line)[2] for line in capsys.readouterr().out.splitlines()[2:]]
    assert found[0] < 0.2 < 0.8 < found[-1]


async def test_state_space(capsys):
    await state_space.main(4, 5)
    errors = [numbers(line)[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(errors) == 2
    assert max(errors) < 0.05


def test_the_docs_hold_the_table_of_the_kept_runs(capsys, tmp_path):
    root = Path(__file__).parents[2]
    runs = Runs(root / "examples" / "benchmarks" / "accuracy_runs.jsonl").select(seed=0)
    comparison.print_tables(runs)
    assert capsys.readouterr().out.split("\n\n")[1] in (root / "docs" / "benchmarks.md").read_text()
    comparison.draw(runs, tmp_path / "accuracy.png")
    assert imread(tmp_path / "accuracy.png").std() > 0


def test_the_score_of_a_normal_against_its_own_draws_is_known():
    rng = np.random.default_rng(0)
    found = large.crps(rng.normal(size=(20_000, 20, 1)), rng.normal(size=(20_000, 1)))
    assert found == pytest.approx(1 / np.sqrt(np.pi), abs=0.01)


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("kettle", ["simulate", "Bank.from_columns"]),
        ("survey", ["simulate"]),
        ("shop", ["simulate", "plots.graph"]),
        ("queue", ["simulate, from a store"]),
        ("courier", ["compile"]),
    ],
)
async def test_the_benchmark_of_every_call_runs_what_a_call_needs(model, names, capsys):
    cells = await calls.measure(model, "usual", names)
    assert list(cells) == names
    calls.print_table(model, {"usual": cells})
    assert "`" + names[-1].partition(",")[0] + "`" in capsys.readouterr().out
