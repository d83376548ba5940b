"""What the parser knows of a model."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from foerster_async.model.axes import Axes
from foerster_async.model.names import Name, NameIndex, as_name, parts
from foerster_async.model.supports import Shape, Support

Place = tuple[Name, tuple[int, ...] | None]
"""A site, a stem or a plate, and the element of the site if only one is meant."""


@dataclass(frozen=True)
class Sites:
    """The names, supports and plates of a model's sites."""

    names: NameIndex
    support_of: Callable[[Name], Support | None]
    """None for a site that is no variable, or whose support is not known yet."""
    site_axes: Mapping[Name, Axes]
    """The plates of each site that lies in any."""
    known_inputs: Collection[Name] = ()
    hidden: Collection[Name] = ()
    partial: bool = False
    """The model has more sites than these, so data under any other name are skipped."""

    @functools.cached_property
    def plates(self) -> dict[Name, Axes]:
        """Each plate's axis, after those of the plates around it. Outer plates come first."""
        chains = dict.fromkeys(self.site_axes.values())
        return {axes[n].name: axes[: n + 1] for axes in chains for n in range(len(axes))}

    @functools.cached_property
    def axes_of(self) -> dict[Name, Axes]:
        """The plates of each site and stem that lies in any, and of each plate."""
        found = dict(self.site_axes)
        for name, axes in self.site_axes.items():
            for length in range(len(parts(axes[0].name)), len(parts(name))):
                around = tuple(axis for axis in axes if len(parts(axis.name)) <= length)
                found[as_name(parts(name)[:length])] = around
        return found

    def is_innermost(self, plate: Name) -> bool:
        """Whether no plate is known to lie inside this one."""
        return not any(axis.name == plate for axes in self.plates.values() for axis in axes[:-1])

    def axes(self, place: Place) -> Axes:
        """The plates along which the value at a place runs.

        A heading such as `trial[x,3]` names a member too, and so its value runs along none.
        """
        name, element = place
        axes = self.axes_of.get(name, ())
        support = self.support_of(name) if axes and element else None
        return () if support and len(element or ()) == len(support.shape) else axes

    def shape(self, place: Place) -> Shape | None:
        """The shape of one member's value at a place, or None if it is not known."""
        name, element = place
        if element:
            return ()
        support = self.support_of(self.names.members(name, "")[0])
        if support is None:
            return None
        stacked = self.names.stacked_shape(name) if self.names.is_stem(name) else ()
        return (*stacked, *support.shape[len(self.axes(place)) :])
