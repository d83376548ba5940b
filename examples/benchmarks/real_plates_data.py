"""The data sets of the benchmark of groups and series, each as a mapping of columns.

The theophylline study is that of Boeckmann, Sheiner and Beal (1994). The returns are those of the
S&P 500 in the 1990s, from Venables and Ripley.
"""

from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data"
TYPICAL = np.log([1.5, 2.8, 32])
"""The rate of absorption, the clearance and the volume of a subject of 70 kg."""


def concentration(xp, level, dose, weight, time):
    absorption, clearance, volume = xp.exp(level[0]), xp.exp(level[1]), xp.exp(level[2])
    volume = volume * weight / 70
    elimination = clearance * (weight / 70) ** 0.75 / volume
    curve = (xp.exp(-elimination * time) - xp.exp(-absorption * time)) / (absorption - elimination)
    return dose * weight * absorption / volume * curve


def study():
    table = np.genfromtxt(DATA / "theophylline.csv", delimiter=",", names=True)
    return {name: table[name] for name in table.dtype.names} | {
        "subject": table["subject"].astype(int)
    }


def thinned():
    """With a random third of the readings removed."""
    table = study()
    kept = np.sort(np.random.default_rng(0).permutation(120)[:80])
    return {name: column[kept] for name, column in table.items()}


def simulated(subjects):
    """Each subject has the design of a real one, and ten readings."""
    table, rng = study(), np.random.default_rng(subjects)
    real = rng.integers(1, 13, subjects)
    rows = np.concatenate([np.flatnonzero(table["subject"] == each) for each in real])
    table = {name: column[rows] for name, column in table.items()}
    table["subject"] = np.repeat(np.arange(subjects), 10)
    levels = rng.normal(TYPICAL, [0.6, 0.3, 0.15], (subjects, 3))[table["subject"]]
    mean = concentration(np, levels.T, table["dose"], table["weight"], table["time"])
    return table | {"conc": rng.normal(mean, 0.7)}


def returns(days):
    return {"y": np.loadtxt(DATA / "returns.csv", skiprows=1)[:days]}


CASES = {
    "study": ("theophylline", study),
    "thinned": ("theophylline", thinned),
    "5 subjects": ("theophylline", lambda: simulated(5)),
    "20 subjects": ("theophylline", lambda: simulated(20)),
    "200 subjects": ("theophylline", lambda: simulated(200)),
    "75 days": ("volatility", lambda: returns(75)),
    "100 days": ("volatility", lambda: returns(100)),
    "750 days": ("volatility", lambda: returns(750)),
}
"""Each one's model, and a function that gives its data."""
TARGETS = {
    "theophylline": {"mu": "mu", "omega": "omega", "sigma": "sigma", "level": ("subject", "level")},
    "volatility": {"mu": "mu", "phi": "phi", "s": "s", "h": ("day", "h")},
}
"""The quantities that are compared: their names in NumPyro's model, and in ours."""
