"""The posteriors of many observations."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, overload

from foerster_async.data.frames import stacked_frames
from foerster_async.inference.posterior import Posterior
from foerster_async.parsing.containers import Index


class Posteriors(Sequence[Posterior]):
    """One posterior for each observation, in order."""

    def __init__(self, count: int, make: Callable[[int], Posterior], index: Index) -> None:
        self._index = index
        self._rows = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Posterior: ...
    @overload
    def __getitem__(self, index: slice) -> list[Posterior]: ...
    def __getitem__(self, index: int | slice) -> Posterior | list[Posterior]:
        if isinstance(index, slice):
            return [self[row] for row in self._rows[index]]
        return self._make(self._rows[operator.index(index)])

    def to_pandas(self) -> Any:
        """One DataFrame of all the draws, whose index is (observation, draw).

        Observations from pandas keep their labels, if those are distinct. Others are numbered.
        """
        labelled = self._index is not None and self._index.is_unique
        rows = zip(self._index if labelled else self._rows, self, strict=True)
        return stacked_frames({row: one.to_pandas() for row, one in rows}, "observation")

    def __repr__(self) -> str:
        return f"<{len(self):,} posteriors>"
