"""Packs all that differs between the observations that share compiled code into a few arrays."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from foerster_async.compiler.expressions import Law, static_key
from foerster_async.density.censoring import Censoring
from foerster_async.density.factorization import Factorization
from foerster_async.density.observed import Observed
from foerster_async.density.padding import like_first, pad
from foerster_async.density.roles import Role, Unknowns
from foerster_async.model.distributions.univariate import Univariate
from foerster_async.model.supports import Array, Shape

VALUES, LOW, HIGH, SEEN, FREE = "<values>", "<low>", "<high>", "<seen>", "<free>"
"""The parts of a site. The parameters of a prior go by their own names."""
MOST_PRIORS = 32


class Data(NamedTuple):
    """The first argument of a compiled density."""

    centring: Any
    """The parts of a `Centring`, end to end."""
    numbers: Any
    masks: Any
    columns: Any
    """For each coordinate of the padded model, the real one that it reads. None with no padding."""
    places: Any
    """The other way: for each real coordinate, its place in the padded model."""
    constant: Any
    """To be added to the log density."""

    def with_centring(self, centring: Array) -> "Data":
        """From one with a column for each real coordinate."""
        padded = centring if self.columns is None else centring[:, np.asarray(self.columns)]
        return self._replace(centring=padded.ravel())

    def width(self, size: int) -> int:
        """How many coordinates the compiled code takes for `size` real ones."""
        return size if self.places is None else len(self.places)


def adjustable_priors(terms: Factorization, unknowns: Unknowns) -> dict[int, Law]:
    """The priors whose parameters are data, so that other values need no new compilation."""
    found = {
        index: law
        for index, role in unknowns.roles.items()
        if role.free.any()
        and (law := terms.law(index))
        and isinstance(law.template, Univariate)
        and all(node.constant for node in law.parameters.values())
    }
    return found if len(found) <= MOST_PRIORS else {}  # many are a loop, best left as constants


class Packing:
    """Where each part of each site lies in `Data.numbers` or in `Data.masks`."""

    def __init__(self, terms: Factorization, unknowns: Unknowns) -> None:
        """Both are those of the padded model."""
        self._terms, self._unknowns, roles = terms, unknowns, unknowns.roles
        observed = {i: role.site.shape for i, role in roles.items() if role.observed}
        censored = {i: role.site.shape for i, role in roles.items() if role.censoring}
        guards = {i: terms.sites[i].shape for i in unknowns.guards}
        ragged = {i: role.site.shape for i, role in roles.items() if _has_free_mask(role)}
        self.priors = adjustable_priors(terms, unknowns)
        parameters = {
            (name, i): node.shape
            for i, law in self.priors.items()
            for name, node in law.parameters.items()
        }
        self.numbers, self.number_count = _end_to_end(
            {(VALUES, i): shape for i, shape in observed.items()}
            | {(part, i): shape for part in (LOW, HIGH) for i, shape in censored.items()}
            | parameters
        )
        self.masks, self.mask_count = _end_to_end(
            {(SEEN, i): shape for i, shape in (observed | guards).items()}
            | {(FREE, i): shape for i, shape in ragged.items()}
        )
        self.pads = any(roles[i].columns is not None for i in ragged)
        self._labels = {index: found for index in roles if (found := terms.labels(index))}

    def pack(self, terms: Factorization, unknowns: Unknowns, observed: Observed) -> Data:
        """From the observation's own `terms` and `unknowns`, which have no padding."""
        numbers, masks = np.empty(self.number_count), np.empty(self.mask_count, bool)
        for (part, index), (start, shape) in self.numbers.items():
            if part == VALUES:
                found = self._values(unknowns.roles[index], observed, shape)
            elif part in (LOW, HIGH):
                found = _bound(unknowns.roles[index], observed, part, shape)
            else:
                law = terms.law(index)
                assert law
                found = np.asarray(law.parameters[part].shadow)
            numbers[start : start + found.size] = found.ravel()
        constant = 0.0
        for (part, index), (start, shape) in self.masks.items():
            role = unknowns.roles.get(index)
            own = (
                unknowns.guards[index] if role is None else role.seen if part == SEEN else role.free
            )
            masks[start : start + math.prod(shape)] = (mask := pad(own, shape)).ravel()
            if part == FREE and index in unknowns.labels:  # each spare label is summed over too
                constant -= np.count_nonzero(~mask) * math.log(len(self._labels[index].values))
        columns, places = self._coordinates(unknowns) if self.pads else (None, None)
        return Data(None, numbers, masks, columns, places, np.asarray(constant))

    def _values(self, role: Role, observed: Observed, shape: Shape) -> Array:
        """Labels become their codes. A gap gets a possible value, which keeps gradients finite."""
        index, column = role.site.index, observed.values.get(role.site.name)
        labels = self._labels.get(index)
        filler = 0 if labels else self._terms.nodes[index].shadow
        if column is None:
            return np.broadcast_to(filler, shape)
        values = np.asarray(labels.codes(column) if labels else column)[0, ...]
        if not role.site.plates:
            return values if role.all_seen else np.where(role.seen, values, filler)
        return like_first(pad(values, shape), pad(role.seen, shape), len(role.site.plates), filler)

    def _coordinates(self, unknowns: Unknowns) -> tuple[Array, Array]:
        """`Data.columns` and `Data.places`. The latter has one of a few lengths too."""
        width = size = self._unknowns.size
        while width > 1 and math.ceil(width / 2) >= unknowns.size:
            width = math.ceil(width / 2)
        columns, places = np.zeros(size, int), np.full(width, size)
        for index, padded in self._unknowns.roles.items():
            if padded.columns is not None:
                role, shape = unknowns.roles[index], padded.columns.shape
                assert role.columns is not None
                own, real = pad(role.columns, shape), pad(role.placed, shape)
                places[own[real]] = padded.columns[real]
                own = like_first(own, real, len(role.site.plates), own[real][0])
                columns[padded.columns[padded.placed]] = own[padded.placed]
        return columns, places


def _has_free_mask(role: Role) -> bool:
    return bool(role.site.plates) and not role.whole and bool(role.free.any())


def _bound(role: Role, observed: Observed, part: str, shape: Shape) -> Array:
    bound = observed.bounds[role.site.name][part == HIGH]
    if role.censoring is Censoring.INTEGRATED or not role.site.plates:
        return pad(bound, shape, np.inf if part == HIGH else -np.inf)
    bound = pad(bound, shape)
    return like_first(bound, pad(role.exists, shape), len(role.site.plates), bound)


def _end_to_end(
    shapes: Mapping[tuple[str, int], Shape],
) -> tuple[dict[tuple[str, int], tuple[int, Shape]], int]:
    """Each part's start and shape, and their total size."""
    places, size = {}, 0
    for key, shape in shapes.items():
        places[key], size = (size, shape), size + math.prod(shape)
    return places, size


def positions(place: tuple[int, Shape]) -> Array:
    """Where each element of a part lies."""
    start, shape = place
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def form_of_priors(terms: Factorization, unknowns: Unknowns) -> Hashable:
    """Equal for two sets of priors that one compiled density serves."""
    adjustable, forms = adjustable_priors(terms, unknowns), list[Any]()
    for index in sorted(adjustable.keys() | terms.priors.keys()):
        law = terms.law(index)
        template = law.template if law else terms.priors[index]
        attributes = dict(vars(template))
        if law and index in adjustable:
            attributes |= {name: node.shape for name, node in law.parameters.items()}
        forms.append((index, index in adjustable, type(template), static_key(attributes)))
    return tuple(forms)
