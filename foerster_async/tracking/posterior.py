"""The posterior that `track` gives after a reading."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name
from foerster_async.model.supports import Array

FILTER = "filter"


class Answer(NamedTuple):
    """What a filter or a network makes of the readings so far."""

    columns: Mapping[Name, Array]
    warnings: tuple[str, ...]
    diagnostics: Mapping[str, Any]
    exact: bool


class TrackedPosterior(Posterior):
    """The parameters and the latest step, given all readings so far. Its scan has one step."""

    @property
    def kind(self) -> str:
        """One line that says what these draws rest on."""
        found = self.diagnostics
        after = f"After {found['readings']:,} reading{'s' * (found['readings'] > 1)}."
        if found["method"] != FILTER:
            return f"{super().kind} {after}"
        how = f"weighed by a particle filter, with about {found['ess']:,.0f} effective draws"
        if found["smoothings"]:
            return f"Filtered: {how}, and smoothed, which is approximate. {after}"
        return f"{'Exact' if self.exact else 'Filtered'}: {how}. {after}"
