"""Every operation of the table, and the compiler's idioms, in NumPy and in JAX."""

import textwrap

import jax
import numpy as np
import pytest

import foerster_async as fa
from foerster_async.compiler import operations
from foerster_async.density.jax_namespace import tracers
from foerster_async.model.distributions.namespaces import arrays
from foerster_async.runtime.jax_settings import double_jax
from tests.compiler import idioms
from tests.compiler.plain import define
from tests.density import harness
from tests.density.oracle import log_joint

OF_FLAGS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
OPTIONS = {"quantile": {"q": (0.2, 0.7)}, "percentile": {"q": 30}, "std": {"ddof": 1}}
ARGUMENTS = {"digitize": ((-1, 0.3, 2),), "interp": ((-1, 0, 1), (3, 0, 2)), "round": (1,)}


def entries_of_the_table():
    rng = np.random.default_rng(0)
    edges = [0.0, 1.0, -1.0, 0.5, 30.0, -45.0, 1e-9, np.inf, -np.inf, np.nan]
    reals = np.concatenate([rng.normal(0, 2, 14), rng.random(14)])
    for name in sorted(operations.UFUNCS):
        count = getattr(getattr(arrays, name), "nin", 3)
        operands = [np.append(reals, edges)] if count == 1 else [reals, reals[::-1] ** 2, reals / 9]
        if name in ("beta", "betainc", "betaln", "gammainc", "gammaincc", "gammaln", "psi"):
            operands = [np.abs(operand) + 0.001 for operand in operands]
        yield name, {}, [o > 0.5 if name in OF_FLAGS else o for o in operands[:count]]
    for name in sorted(operations.WITH_OPTIONS):
        yield "map", {"function": name, "args": ARGUMENTS.get(name, ()), "kwargs": {}}, [reals]
    for name in sorted(operations.ALONG_AXES):
        kwargs, values = OPTIONS.get(name, {}), rng.normal(size=(3, 4, 2))
        shape = np.shape(getattr(arrays, name)(values[..., 0], axis=1, **kwargs))
        yield "along", {"function": name, "axes": (1,), "shape": shape, "kwargs": kwargs}, [values]
    lopsided = 3 * np.eye(3)[..., None] + rng.random((3, 3, 2))
    for name in sorted(operations.OF_MATRICES):
        yield "matrix", {"function": name}, [lopsided]


def test_every_entry_of_the_table_is_the_same_in_jax():
    entries = list(entries_of_the_table())

    def results(xp, operands):
        pairs = zip(entries, operands, strict=True)
        return [operations.implementation(xp, *entry[:2])(*given) for entry, given in pairs]

    operands = [entry[2] for entry in entries]
    with double_jax():
        found = jax.jit(lambda o: results(tracers, o), compiler_options=harness.UNOPTIMISED)(
            operands
        )
    with np.errstate(all="ignore"):
        expected = results(arrays, operands)
    wrong = [
        options.get("function", name)
        for (name, options, _), ours, theirs in zip(entries, found, expected, strict=True)
        if not np.allclose(ours, theirs, 1e-7, 1e-12, equal_nan=True)
    ]
    assert not wrong


def program_of(chosen):
    lines = [f"{name} = yield sample('{name}', dist.Normal(0, 2))" for name in "abc"]
    for k, idiom in enumerate(chosen):
        lines += [idiom, f"yield sample('y{k}', dist.Normal(np.arcsinh(1.0 * m), 1))"]
    body = textwrap.indent("\n".join(lines), "    ")
    return define(f"{idioms.HELPERS}\nasync def simulator():\n{body}")


@pytest.mark.parametrize("first", range(8))
async def test_idioms(first):
    chosen = [idiom for idiom in idioms.TRACED[first::8] if "stats.norm" not in idiom]
    observed = {f"y{k}": 0.3 for k in range(len(chosen))}
    points = np.random.default_rng(first).normal(0, 2.5, (8, 3))
    await harness.assert_density_is_right(program_of(chosen), observed, points=points)


async def test_flags_and_whole_numbers_are_worked_on_in_double_precision():
    chosen = [
        "m = a * np.mean(np.array([a, b, c]) > 0) + np.std(np.array([a, b, 1]) > 0)",
        "m = special.expit(np.sum(np.array([a, b]) > 0)) * c + np.sqrt(np.argmax([a, b, c]))",
        "x = yield deterministic('x', 0 if a > 0 else b)\nm = np.stack([2 * x, 1]).sum()",
        "z = yield deterministic('z', b if a > 0 else 0)\nm = np.stack([2 * z, 1]).sum()",
    ]
    observed = {f"y{k}": 0.3 for k in range(len(chosen))}
    points = np.random.default_rng(0).normal(0, 2, (8, 3))
    await harness.assert_density_is_right(program_of(chosen), observed, points=points)


async def test_a_run_that_raises_has_no_density():
    chosen = [idiom.replace("7.44", "2") for idiom in idioms.RAISING if "4000" not in idiom]
    observed = {f"y{k}": 0.3 for k in range(len(chosen))}
    simulator = program_of(chosen)
    task = await fa.compile(simulator)
    joint = harness.joint_of(task, observed)
    points = np.array([[a, 0.3, -0.2] for a in (-7.1, -2.6, -1.1, 0.4, 5.9, 6.3, 7.7)])
    expected = [log_joint(simulator, dict(zip("abc", p, strict=True)) | observed) for p in points]
    assert np.isinf(expected).sum() == 4
    np.testing.assert_allclose(harness.assert_jax_agrees(joint, points), expected)


def test_the_quick_exponential_and_root_are_right_to_rounding():
    logs = np.r_[np.linspace(-700, 709, 2001), -np.inf, -800, 710, np.inf, np.nan]
    positive = np.exp(logs[:2001])
    with double_jax(), np.errstate(over="ignore"):
        np.testing.assert_allclose(tracers.exp(logs), np.exp(logs), 1e-14)
        np.testing.assert_allclose(tracers.rsqrt(positive), positive**-0.5, 1e-14)
