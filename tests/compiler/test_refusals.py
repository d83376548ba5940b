import itertools

import pytest

import foerster_async as fa
from foerster_async import call, deterministic, dist, sample, support
from tests.models import gaussian


async def sometimes():
    if (yield sample("flip", dist.Flip(0.001))):
        yield sample("extra", dist.Normal(0, 1))


async def twice():
    yield sample("x", dist.Normal(0, 1))
    yield sample("x", dist.Normal(0, 1))


async def endless():
    for i in itertools.count():
        yield sample(("x", i), dist.Normal(0, 1))


async def endless_without_sites():
    while True:
        yield fa.rng()


async def bottomless():
    yield call(bottomless)


async def oversized():
    yield sample("x", dist.Normal(0, 1), shape=10**10)


async def forgot_then_used():
    z = sample("z", dist.Normal(0, 1))
    yield sample("x", dist.Normal(2 * z, 1))


async def forgot_as_parameter():
    z = sample("z", dist.Normal(0, 1))
    yield sample("x", dist.Normal(z, 1))


async def forgot_the_last():
    z = yield sample("z", dist.Normal(0, 1))
    sample("x", dist.Normal(z, 1))


async def forgot_all():
    sample("z", dist.Normal(0, 1))


async def yields_a_number():
    yield 3.0


async def changing_shape():
    n = yield sample("n", dist.Poisson(3))
    yield sample("x", dist.Normal(0, 1), shape=n + 1)


async def text_variable():
    generator = yield fa.rng()
    yield deterministic("word", generator.choice(["a", "b"]))


@pytest.mark.parametrize(
    ("simulator", "words"),
    [
        (sometimes, ["'extra'", "boundary"]),
        (twice, ["'x'", "twice", "scope="]),
        (endless, ["'x'", "100,000 sites"]),
        (endless_without_sites, ["200,000 effects"]),
        (bottomless, ["100 nested"]),
        (oversized, ["'x'", "1,000,000 numbers"]),
        (forgot_then_used, ["'z'", "yield"]),
        (forgot_as_parameter, ["'z'", "yield"]),
        (forgot_the_last, ["'x'", "yield"]),
        (forgot_all, ["yield"]),
        (yields_a_number, ["float", "no effect"]),
        (changing_shape, ["'x'", "shape", "boundary"]),
        (text_variable, ["'word'", "Finite"]),
    ],
)
async def test_refusal_names_the_site_the_line_and_the_repair(simulator, words):
    with pytest.raises(fa.SimulatorError) as caught:
        await fa.compile(simulator)
    for word in [*words, "test_refusals.py:"]:
        assert word in str(caught.value)


async def test_branches_that_only_seem_to_change_the_sites_are_accepted():
    async def simulator():
        x = yield sample("x", dist.Normal(0, 1))
        if x > 0:
            yield sample("y", dist.Normal(1, 1))
        if x <= 0:
            yield sample("y", dist.Normal(-1, 1))

    assert (await fa.compile(simulator)).parents["y"] == {"x"}


async def test_the_users_own_error_is_no_fallback():
    async def simulator():
        x = yield sample("x", dist.Normal(0, 1))
        yield sample("y", dist.Normal(x + [1.0], 1))  # noqa: RUF005

    with pytest.raises(TypeError, match="unsupported operand") as caught:
        await fa.compile(simulator)
    assert not isinstance(caught.value, fa.FoersterError)
    assert "'x'" in caught.value.__notes__[0]


async def test_invalid_parameter_names_the_site():
    async def simulator(sd):
        x = yield sample("x", dist.Normal(0, 1))
        yield sample("y", dist.Normal(0, sd(x)))

    with pytest.raises(fa.SimulationError, match=r"'y'.*sd=-1"):
        await fa.compile(simulator, args=(lambda x: -1,))
    with pytest.raises(fa.SimulationError, match="'y'"):
        await fa.simulate(await fa.compile(simulator, args=(lambda x: x + 3,)), 10_000, seed=0)
    with pytest.raises(TypeError, match="'y': sd must be a number"):
        await fa.compile(simulator, args=(lambda x: "1",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["Z"]}, "Did you mean 'z'"),
        ({"targets": ["z"], "known_inputs": ["z"]}, "both a target"),
        ({"targets": ["z"], "hidden": ["z"]}, "both hidden"),
        ({"targets": ["z"], "conditionings": [{"z"}]}, "both a target"),
        ({"conditionings": "all"}, "list of sets"),
        ({"hidden": ["x", "y", "z"]}, "Nothing is left"),
        ({"schema": {"x": "real"}}, "Give a support"),
        ({"schema": {"x": support.Real(3)}}, r"shape \(3,\)"),
        ({"args": 3}, "must be a tuple"),
        ({"structure": "sparse"}, "'derived' or 'dense'"),
    ],
)
async def test_bad_options(options, message):
    with pytest.raises(fa.FoersterError, match=message) as caught:
        await fa.compile(gaussian, **options)
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize("carried", ["the last value", "a counter"])
async def test_trials_that_share_state_are_refused(carried):
    async def trial(state):
        mean = state[0]
        state[0] += carried == "a counter"
        x = yield sample("x", dist.Normal(mean, 1))
        state[0] = x if carried == "the last value" else state[0]

    async def simulator():
        mean = yield sample("mean", dist.Normal(0, 1))
        yield fa.repeat("trial", trial, [mean], count=range(2, 10))

    with pytest.raises(fa.SimulatorError, match=r"\('trial', 'x'\) at .* the trials before it"):
        await fa.compile(simulator)


@pytest.mark.parametrize("source", ["a site", "rng"])
async def test_trials_may_differ_and_keep_a_log(source):
    log = []

    async def trial(mean):
        shift = (yield fa.rng()).normal() if source == "rng" else (yield sample(dist.Normal(0, 1)))
        log.append((yield sample("x", dist.Normal(mean + shift, 1), shape=2)))
        yield deterministic("twice", 2 * log[-1])

    async def simulator():
        yield fa.repeat("trial", trial, (yield sample("mean", dist.Normal(0, 1))), count=4)

    assert (await fa.compile(simulator)).schema["trial", "x"].shape == (4, 2)


@pytest.mark.parametrize(
    ("effect", "repair"),
    [
        (lambda: sample("x", dist.Normal(loc=0, scale=1)), "Normal takes mean, sd"),
        (lambda: sample("x", dist.Bernoulli(probs=0.5)), "the argument p"),
        (lambda: sample("x", dist.Normal(0, 1), obs=1), "observe"),
        (lambda: sample("x", dist.Normal(0, 1).expand([3])), "shape=3"),
        (lambda: sample("x", dist.LogUniform(1, 2)), "scipy.stats"),
    ],
)
async def test_a_habit_from_another_library_gets_its_repair(effect, repair):
    async def simulator():
        yield effect()

    with pytest.raises((TypeError, AttributeError)) as caught:
        await fa.compile(simulator)
    assert repair in caught.value.__notes__[0]
    assert "at its first site" in caught.value.__notes__[0]
