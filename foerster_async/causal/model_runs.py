"""Runs a boundary's model under an interpreter. Its sites are found as each run reaches them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.probe import fields_of
from foerster_async.compiler.task import Task
from foerster_async.errors import UnsupportedError
from foerster_async.model.driver import drive, start
from foerster_async.model.effects import Sample
from foerster_async.model.handlers import Handler, concrete, draw_shape
from foerster_async.model.names import Name, parts


class ModelRun(Handler):
    """One run. The interpreter supplies its own noise. Outputs follow as deterministic sites."""

    def __init__(self, task: Task, interpreter: Interpreter, values: dict[Name, Any]) -> None:
        self.values = values
        self._task = task
        self._interpreter = interpreter

    async def run(self, has_loop: bool) -> None:
        task, self.has_loop = self._task, has_loop
        assert task.boundary and task.boundary.model
        try:
            returned = await drive(start(task.boundary.model, ()), self)
            if task.boundary.project and task.boundary.model is task.simulator:
                returned = task.boundary.project(
                    dict(self.values) if returned is None else returned
                )
            outputs = fields_of(returned)
            for name in task.schema:
                if name not in self.values and (found := find(outputs, name)) is not None:
                    self.deterministic(name, found)
        except Exception as error:
            error.add_note(f"In draw {self._interpreter.rows}, after site {self.last_name!r}.")
            raise

    def sample(self, name: Name, effect: Sample) -> Any:
        if effect.name is None:
            raise UnsupportedError(
                f"The site at {self.location} has no name, and causal=True needs one."
            )
        distribution = concrete(name, effect.distribution)
        batch = draw_shape(name, effect, distribution)
        shape, noise_shape = batch + distribution.event_shape, batch + distribution.noise_shape
        site = Site(self._new(name), len(self.values), shape, self.location, noise_shape)
        return self._keep(name, self._interpreter.sample(site, distribution, None))

    def deterministic(self, name: Name, value: Any) -> Any:
        site = Site(self._new(name), len(self.values), (), self.location, None, raw=True)
        return self._keep(name, self._interpreter.deterministic(site, value))

    def rng(self) -> np.random.Generator:
        raise UnsupportedError(
            f"rng() at {self.location} is hidden randomness, which cannot be replayed. Give "
            "fa.boundary a model= in which each draw is a site."
        )

    def _new(self, name: Name) -> Name:
        if name in self.values:
            raise self.repeated(name)
        return name

    def _keep(self, name: Name, value: Any) -> Any:
        self.values[name] = snapshot(value)
        return value.copy() if type(value) is np.ndarray else value


def snapshot(value: Any) -> Any:
    """The model may write into its own lists and arrays later."""
    return np.array(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else value


def find(values: Mapping[Any, Any], name: Name) -> Any:
    """A site's value, given by its name or stacked under its stem. None if it is not there."""
    stem, *indices = parts(name)
    if name in values or stem not in values or not all(type(i) is int for i in indices):
        return values.get(name)
    return np.asarray(values[stem])[tuple(map(int, indices))]
