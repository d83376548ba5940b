"""Builds one observation's density, and holds its forms against each other and the oracle."""

import logging
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import foerster_async as fa
from foerster_async.data.reader import read_observations
from foerster_async.density.evaluation import Evaluation
from foerster_async.density.factorization import Factorization
from foerster_async.density.joint import Joint, unknowns_of
from foerster_async.density.runs import Runner
from foerster_async.density.transforms import Transform
from foerster_async.runtime.jax_settings import double_jax
from foerster_async.simulation.seeding import Seeding
from tests.density.oracle import log_joint

logging.getLogger("foerster_async.density").setLevel("DEBUG")  # a failure shows why JAX gave up
NAN = math.nan
UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def joint_of(task, observed, in_jax=False, priors=None):
    job = mock.MagicMock()
    job.settings.applied.return_value.__exit__.return_value = False
    job.interruptible.return_value.__exit__.return_value = False
    table = read_observations(task.problem, observed, "missing", job, False, intervals=True)
    original, task = task, task.resized(table.lengths)
    runner = Runner(task, Factorization.of(task, priors), job, lambda: None, Seeding(0), False)
    unknowns = unknowns_of(runner, table, np.random.default_rng(0), True)

    def prefers(evaluation, _):
        return in_jax and evaluation.may_compile and evaluation.compiled is not None

    with mock.patch.object(Evaluation, "prefers_jax", prefers):
        return Joint(original, runner, unknowns, table, None, lambda *_: None)


def values_and_gradients(joint, points):
    # It is traced here, so `Joint.traced` need not try that first.
    compiled = joint._compiled
    traceable, data = compiled.traceable, joint._data

    def both(data, points):
        room = (0, data.width(joint.size) - joint.size), (0, 0)
        values, pull_back = jax.vjp(lambda x: traceable.function(data, jnp.pad(x, room)), points)
        return values, pull_back(np.ones(len(values)))[0].T

    with double_jax():
        return map(np.asarray, jax.jit(both, compiler_options=UNOPTIMISED)(data, points.T))


def differences(function, points, step=1e-6):
    """(points, coordinates, ...) central differences of a function of many points."""
    count, size = points.shape
    moved = points[:, None, None] + np.array([step, -step])[:, None] * np.eye(size)[:, None]
    found = function(moved.reshape(-1, size))
    found = found.reshape(count, size, 2, *found.shape[1:])
    return (found[:, :, 0] - found[:, :, 1]) / (2 * step)


def assert_jax_agrees(joint, points, log_density=None, tolerance=1e-9):
    """With `log_density`, by default NumPy's. Gives the values."""
    log_density = log_density or joint.log_density
    expected = log_density(points)
    assert np.isfinite(expected).any()
    values, gradients = values_and_gradients(joint, points)
    np.testing.assert_allclose(values, expected, tolerance, tolerance)
    possible = np.isfinite(expected)
    if joint.size:
        slopes = differences(log_density, points[possible], max(1e-6, 100 * tolerance))
        np.testing.assert_allclose(gradients[possible], slopes, 1e4 * tolerance, 1e4 * tolerance)
    return expected


def radii(points, role):
    """An angle's two coordinates are a point of the plane."""
    return np.linalg.norm(points[:, role.columns], axis=-1)[:, role.free]


def values_at(joint, points, observed):
    """For each point, what the oracle takes; and the real unknowns, as (points, coordinates)."""
    roles = [role for role in joint.unknowns.roles.values() if role.columns is not None]
    names = [role.site.name for role in roles]
    columns, _ = joint.complete(points, len(points), names, np.random.default_rng(0))
    reals = [np.zeros((len(points), 0))]
    for role in roles:
        column = np.array(columns[role.site.name], float)
        if role.transform is Transform.SIMPLEX:  # the last share gives way to the common offset
            column[..., -1] = special.logsumexp(points[:, role.columns], -1)
        free = role.free
        if role.transform in (Transform.CORRELATION, Transform.COVARIANCE):
            free = np.tril(free, -(role.transform is Transform.CORRELATION))
        reals.append(column[:, free])
        if role.transform is Transform.ANGLE:
            reals.append(radii(points, role))
    each = [observed | {name: columns[name][i] for name in names} for i in range(len(points))]
    return each, np.concatenate(reals, 1)


def expected_density(joint, points, observed, density):
    """`density` of the values, times the volume of the map from coordinates to values."""
    totals = np.array([density(values) for values in values_at(joint, points, observed)[0]])
    if joint.size:
        slopes = differences(lambda moved: values_at(joint, moved, observed)[1], points)
        totals += np.linalg.slogdet(slopes)[1]
    for role in joint.unknowns.roles.values():
        if role.transform is Transform.SIMPLEX:
            offsets = special.logsumexp(points[:, role.columns], -1)[:, role.events(role.free)]
            totals += stats.norm.logpdf(offsets).sum(1)
        if role.transform is Transform.ANGLE:
            totals += stats.lognorm.logpdf(radii(points, role), 0.25).sum(1)
    return totals


def some_points(joint, count=3, spread=0.6):
    return np.random.default_rng(1).normal(0, spread, (count, joint.size))


async def assert_density_is_right(simulator, observed, counts=None, points=None, **options):
    """NumPy against the oracle, and JAX and its gradient against NumPy."""
    task = await fa.compile(simulator, **options)
    joint = joint_of(task, observed)
    assert joint.batched, str(task.compilation)
    points = some_points(joint) if points is None else np.array(points, float)
    values = assert_jax_agrees(joint, points)
    known = {name: np.asarray(value)[()] for name, value in observed.items()} | (counts or {})
    expected = expected_density(joint, points, known, lambda v: log_joint(simulator, v))
    np.testing.assert_allclose(values, expected, 1e-7, 1e-6)
    return joint
