"""`fa.compile`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from foerster_async.compiler.assembly import CompileOptions, assemble
from foerster_async.compiler.expressions import static_key
from foerster_async.compiler.identity.making import IdentityMaker
from foerster_async.compiler.probe import NeedsDesign
from foerster_async.compiler.schema import checked_supports
from foerster_async.compiler.task import Task
from foerster_async.errors import FoersterError, InvalidTypeError, InvalidValueError
from foerster_async.model.names import Name, Names
from foerster_async.model.supports import Support
from foerster_async.parsing.design import Design
from foerster_async.runtime import jobs
from foerster_async.runtime.display import Card

T = TypeVar("T")


async def compile(
    simulator: Callable[..., Any],
    *,
    args: Iterable[Any] = (),
    targets: Names | None = None,
    known_inputs: Names = (),
    hidden: Names = (),
    conditionings: str | Iterable[Iterable[Name]] = "any",
    schema: Mapping[Any, Support] | None = None,
    design: Any = None,
    causal: bool = False,
    version: Hashable = None,
    ignore: str | Iterable[str] = (),
    structure: str = "derived",
) -> Task:
    """Derive an inference task from a simulator, an async generator function.

    `task.compilation` says what could be traced. A simulator that awaits is started four times,
    plus once with a `design`, and once for each run that fails. Cancellation stops the simulator
    and propagates.

    Args:
        simulator: The function. It is run as `simulator(*args)`.
        args: Its arguments.
        targets: The variables that are never observed.
        known_inputs: The variables that are always observed. Each `given` is one already.
        hidden: The sites that are simulated but not learned.
        conditionings: "any", or a list of the only sets of names that will be observed.
        schema: Supports, by name, in place of those that the compiler finds.
        design: Examples of the `given` values, in the form of an observation or a list of several.
            Whatever the simulator does not read with `given` is ignored. Without a design, one
            that has a `given` can only be passed to calls that also take an observation, such as
            `fa.infer` and `fa.compare`.
        causal: Declares that each site is a mechanism with its own noise, for `fa.worlds`.
        version: Change it when an outside service changes. Stores and models open only for the
            same simulator.
        ignore: The names of values that have no effect on the rows, such as the time of the start.
        structure: "dense" gives the networks no graph and no symmetries.
    """
    if not callable(simulator):
        raise InvalidTypeError(
            f"compile takes the simulator function, not {type(simulator).__name__}. Write "
            "compile(simulator, args=(...)), without calling it."
        )
    if not isinstance(args, tuple | list):
        raise InvalidTypeError(f"args must be a tuple, such as args=(value,); got {args!r}.")
    if structure not in ("derived", "dense"):
        raise InvalidValueError(f"structure must be 'derived' or 'dense', not {structure!r}.")
    request = CompileOptions(
        simulator,
        tuple(args),
        targets,
        known_inputs,
        hidden,
        conditionings,
        checked_supports(schema or {}),
        bool(causal),
        version,
        structure,
        _checked_names(ignore),
        design,
    )
    return await jobs.run(functools.partial(_compiled, request))


def _compiled(request: CompileOptions, job: jobs.Job) -> Task:
    from foerster_async.compiler.analysis import analyse  # it imports SciPy, which is slow

    with job.interruptible():
        maker = IdentityMaker(request.simulator, request.args)
    try:
        found = analyse(request.simulator, request.args, request.overrides, job, request.design)
    except NeedsDesign as error:
        return _WithoutDesign(request, str(error))
    return assemble(request, found, maker)


class _WithoutDesign(Task):
    """A simulator whose `given` values have no examples, so not even their shapes are known."""

    request: CompileOptions
    refusal: str
    latest: list[tuple[Any, Task]]
    """The design that it was last compiled for, and that task."""

    def __init__(self, request: CompileOptions, refusal: str) -> None:
        vars(self).update(request=request, refusal=refusal, latest=[])

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name not in dir(Task) + list(Task.__dataclass_fields__):
            raise AttributeError(name)
        raise InvalidValueError(self.refusal)

    def _card(self) -> Card:
        return Card(repr(self)[1:-1], (), (), 0, [self.refusal])

    def __repr__(self) -> str:
        return "<Task with no design>"

    def for_observation(self, observed: Any, job: jobs.Job) -> Task:
        # Asking again about one table should not compile it again, here or in JAX.
        for values, task in self.latest:
            with contextlib.suppress(FoersterError):
                if _given_values(task, observed) == values:
                    return task
        task = _compiled(dataclasses.replace(self.request, design=observed), job)
        self.latest[:] = [(_given_values(task, observed), task)]
        return task


def _given_values(task: Task, observed: Any) -> Hashable:
    design = Design(observed)
    found = [design.examples(name, task.sites[name].plates) for name in task.problem.given]
    return static_key([(each.values, each.exists) for each in found])


async def designed(model: T, observed: Any) -> T | Task:
    """A task that has no design, compiled with `observed` as one. Anything else as it is."""
    if isinstance(model, _WithoutDesign):
        return await jobs.run(functools.partial(model.for_observation, observed))
    return model


def _checked_names(ignore: Any) -> frozenset[str]:
    several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    names = list(ignore) if several else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(
            f"ignore takes the names of values, such as ignore=['STARTED']; got {ignore!r}."
        )
    return frozenset(names)
