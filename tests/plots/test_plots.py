"""Each picture shows the numbers that it was given. Every figure is rendered, too."""

import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import foerster_async as fa
from examples.benchmarks.deployment import gaussian_sampler
from examples.state_space import chain
from foerster_async.errors import InvalidValueError, MissingExtraError, UnknownNameError
from tests.plots.conftest import HOSTILE
from tests.source.samples import make as kept

RNG = np.random.default_rng(0)
SEEN = {"size": [0.5, None, None, 2.0]}


def rendered(figure):
    """The figure's texts, once it has been drawn."""
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [text.get_text() for text in figure.findobj(lambda a: hasattr(a, "get_parse_math"))]


def test_pairs_show_the_draws_the_reference_and_the_truth():
    draws = {"a": RNG.normal(3, 1, 1000), "b": RNG.normal(-5, 1, (1000, 2))}
    reference = pd.DataFrame({"b[1]": RNG.normal(-4, 1, 500), "a": RNG.normal(2, 1, 500)})
    figure = fa.plots.pairs(draws, reference=reference, truth={"a": 2.5, "b": [-5, -6]})
    assert {"a", "b[0]", "b[1]", "draws", "reference", "truth"} <= set(rendered(figure))
    assert len(figure.axes) == 6
    corner = figure.axes[3]
    ours, theirs = (points.get_offsets() for points in corner.collections)
    np.testing.assert_array_equal(ours, np.c_[draws["a"], draws["b"][:, 1]])
    np.testing.assert_array_equal(theirs, reference[["a", "b[1]"]])
    assert (corner.lines[0].get_xdata()[0], corner.lines[1].get_ydata()[0]) == (2.5, -6)


async def test_pairs_of_a_posterior_are_its_targets_with_their_labels(growing):
    posterior = await fa.infer(growing, SEEN, seed=0)
    figure = fa.plots.pairs(posterior, truth={"kind": "new"})
    assert {"rate", "kind", "old", "new"} <= set(rendered(figure))
    shares = figure.axes[-1].patches[0].get_data().values
    assert shares.tolist() == [np.mean(posterior["kind"] == kind) for kind in ("new", "old")]
    assert "size[2]" in rendered(fa.plots.pairs(posterior, [("size", 2), "doubling"]))


def test_pairs_of_many_elements():
    draws = {"a": RNG.normal(size=(50, 20))}
    assert "The first 8 of 20 elements" in fa.plots.pairs(draws).get_suptitle()
    with pytest.raises(InvalidValueError, match="holds 16 elements"):
        fa.plots.pairs(draws, "a")
    with pytest.raises(UnknownNameError, match="no draws of 'A'"):
        fa.plots.pairs(draws, "A")
    with pytest.raises(InvalidValueError, match="truth has"):
        fa.plots.pairs(draws, "a[0]", truth={"b": 1})


def test_a_band_holds_the_quantiles():
    series, given = RNG.normal(np.arange(4), 2, (40_000, 4)), Figure()
    figure = fa.plots.band(
        {"y": series}, "y", x=[2, 4, 6, 8], observed=[0, None, 2, 3], levels=[0.8], figure=given
    )
    assert figure is given
    assert "80%" in rendered(figure)
    x, y = figure.axes[0].collections[0].get_paths()[0].vertices.T
    assert [y[x == 6].min(), y[x == 6].max()] == pytest.approx(
        stats.norm(2, 2).interval(0.8), abs=0.05
    )
    np.testing.assert_array_equal(figure.axes[0].lines[1].get_ydata(), [0, np.nan, 2, 3])
    with pytest.raises(InvalidValueError, match="4 elements"):
        fa.plots.band({"y": series}, "y", x=[1, 2])


async def test_a_band_of_a_stem_has_its_observed_sites_too(growing):
    posterior = await fa.infer(growing, SEEN, seed=0)
    days = pd.date_range("2020-01-01", periods=4)[::-1]
    figure = fa.plots.band(posterior, "size", x=days)
    median, points = figure.axes[0].lines
    assert "observed" in rendered(figure)
    np.testing.assert_allclose(median.get_ydata()[::-1], np.median(posterior["size"], 0))
    np.testing.assert_array_equal(points.get_ydata(), [2, np.nan, np.nan, 0.5])


async def test_worlds_stand_side_by_side(growing):
    posterior = await fa.infer(growing, SEEN, seed=0)
    worlds = await fa.worlds(growing, posterior, {"slow": {"rate": fa.do(0.1)}, "same": {}})
    figure = fa.plots.worlds(worlds)
    assert {"slow", "same", "rate", "doubling", "size"} <= set(rendered(figure))
    assert figure.axes[0].lines[0].get_xdata()[0] == 0.1
    factual, slow = figure.axes[-2].lines
    np.testing.assert_allclose(slow.get_ydata(), np.median(worlds["slow"]["size"], 0))
    np.testing.assert_allclose(factual.get_ydata(), np.median(posterior["size"], 0))


def test_training_curves_are_the_receipt(growing):
    figure = fa.plots.training(growing)
    assert {"training", "holdout", "kept"} <= set(rendered(figure))
    holdout = figure.axes[0].lines[1]
    assert holdout.get_ydata().tolist() == [check.holdout for check in growing.receipt.history]
    assert len(figure.axes[1].patches) == len(growing.receipt.losses_by_mask)


async def test_calibration_shows_a_shift_and_no_other(gaussian_task, growing):
    departures = {}
    for name in "exact", "shifted":
        check = fa.checks.calibration(sampler=gaussian_sampler(name), simulations=400)
        figure = fa.plots.calibration(await check(gaussian_task))
        assert any("failed" in text for text in rendered(figure)) == bool(departures), name
        departures[name] = np.abs(figure.axes[0].lines[0].get_ydata()).max()
    # A shift of one sd moves the normal CDF by 0.38 at most.
    band = stats.kstwobign.isf(0.01) / 400**0.5
    assert band * np.array([*departures.values()]) == pytest.approx([0, 0.38], abs=0.07)
    with pytest.raises(InvalidValueError, match=r"fa\.validate"):
        fa.plots.calibration(growing)


async def test_estimates_against_truths_lie_on_the_line_of_shrinkage(gaussian_task):
    check = fa.checks.calibration(sampler=gaussian_sampler("exact"), simulations=200)
    figure = fa.plots.recovery(await check(gaussian_task))
    assert {"z", "truth"} <= set(rendered(figure))
    truth, estimate = figure.axes[0].lines[0].get_data()
    low, high = np.array(figure.axes[0].collections[0].get_segments())[:, :, 1].T
    variance = np.mean(((high - low) / 2 / stats.norm.ppf(0.9)) ** 2)
    assert np.polyfit(truth, estimate, 1)[0] == pytest.approx(1 - variance, abs=0.12)
    assert np.mean((low < truth) & (truth < high)) == pytest.approx(0.8, abs=0.1)


async def test_a_source_by_round():
    source = await fa.load(kept.FOLDER / "source-1.msgpack")
    figure, history = fa.plots.source(source), source.to_pandas()
    name = figure.axes[1].get_title()
    assert name in rendered(figure)
    assert figure.axes[0].lines[0].get_ydata().tolist() == history["c2st"].tolist()
    assert figure.axes[1].lines[0].get_ydata().tolist() == history[f"mean of {name}"].tolist()
    assert len(source.to_dict()["history"]) == len(history) == history.index[-1]
    assert "C2ST" in source._repr_html_()


async def test_the_graph_has_an_arrow_for_each_parent_and_folds_long_chains(gaussian_task):
    texts = fa.plots.graph(gaussian_task).axes[0].texts
    node_at = {tuple(text.get_position()): text.get_text() for text in texts if text.get_text()}
    arrows = {node_at[tuple(t.xyann)] + node_at[tuple(t.xy)] for t in texts if not t.get_text()}
    assert arrows == {"zx", "zy", "xy"}
    folded = rendered(fa.plots.graph(await fa.compile(chain, args=(30, 0.8))))
    assert [text[:9] for text in folded if "30" in text] == ["state \xd730", "sensor \xd73"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


async def test_users_text_stays_text(unruly):
    posterior = await fa.infer(unruly, {}, draws=50)
    worlds = await fa.worlds(unruly, posterior, {name: {HOSTILE[0]: fa.do(1)} for name in HOSTILE})
    checked = await fa.validate(unruly, fa.checks.calibration(simulations=20))
    own = fa.Assessment(None, {HOSTILE[0]: HOSTILE})
    bank = await fa.simulate(unruly.task, 5)
    for result in unruly.task, bank, posterior, worlds, worlds[HOSTILE[0]], checked.assessment, own:
        page = Page(result._repr_html_())
        assert page.tags <= {"div", "strong", "table", "thead", "tbody", "tr", "th", "td", "p"}
        assert HOSTILE[0] in page.text
        assert "\x1b" not in page.text + repr(result)
    assert "[red]" in repr(posterior)
    assert "budget-exhausted" in unruly._repr_html_()

    graph, pairs = fa.plots.graph(unruly.task), fa.plots.pairs(posterior, HOSTILE[:3])
    for figure in graph, pairs, fa.plots.worlds(worlds, HOSTILE[:3]), fa.plots.calibration(checked):
        assert HOSTILE[0] in rendered(figure)
    assert {"[red]", "\\$\\nothing{\\$", "\\x1b[2J"} <= set(rendered(graph))
    graph.savefig(drawing := io.StringIO(), format="svg")
    assert "<script" not in drawing.getvalue()


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[pandas\]"'):
        fa.Summary({}, ()).to_pandas()
    code = (
        "import sys; sys.modules['matplotlib'] = None; import foerster_async as fa;"
        "fa.plots.pairs({'a': [1.5, 2]})"
    )
    told = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install ".[plots]"' in told
