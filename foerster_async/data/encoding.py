"""Raw values, such as texts, through an embedding's encoder."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding
from foerster_async.parsing.containers import is_listed
from foerster_async.runtime.jobs import Job

REMEMBERED_BYTES = 2**27
_ENTRY_BYTES = 300


class Memo:
    """The features of the texts that one call has met. The longest unused make room for more."""

    def __init__(self) -> None:
        self._features: OrderedDict[tuple[Any, str | bytes], Array] = OrderedDict()
        self._bytes = 0

    def get(self, encoder: object, text: str | bytes) -> Array | None:
        features = self._features.pop((encoder, text), None)
        if features is not None:
            self._features[encoder, text] = features
        return features

    def put(self, encoder: object, text: str | bytes, features: Array) -> None:
        self._features[encoder, text] = features
        self._bytes += len(text) + features.nbytes + _ENTRY_BYTES
        while self._bytes > REMEMBERED_BYTES:
            (_, text), features = self._features.popitem(last=False)
            self._bytes -= len(text) + features.nbytes + _ENTRY_BYTES


# A call encodes its rows in many batches, and its memo ends with it.
_memos: weakref.WeakKeyDictionary[Job, Memo] = weakref.WeakKeyDictionary()


def embed(
    name: Name, raws: Sequence[Any], support: Embedding, job: Job | None, memo: Memo | None = None
) -> Array:
    """(len(raws), size) features. Equal texts are encoded once in a job, or else in a `memo`."""
    encoder = support.encoder
    assert encoder is not None
    if encoder.encode is None:
        raise UnsupportedError(
            f"{name!r} needs the encoder {encoder.id!r}, version {encoder.version!r}. Load the "
            f"model with task=, or give the {support.size} features themselves, as floats."
        )
    memo = (memo or Memo()) if job is None else _memos.setdefault(job, Memo())
    which = encoder, id(encoder.encode), support.size
    features = np.empty((len(raws), support.size))
    for row, raw in enumerate(raws):
        text = isinstance(raw, str | bytes)
        vector = memo.get(which, raw) if text else None
        if vector is None:
            vector = _encode(name, encoder.encode(raw), support, job)
            if text:
                memo.put(which, raw, vector)
            elif are_features(raw, support) and not np.allclose(vector, raw, 1e-6, 0):
                raise UnsupportedError(
                    f"The values of {name!r} are {support.size} numbers, and so are its features, "
                    "so an observation could be either. Call the encoder's function in the "
                    "simulator and on the observation, and give the Embedding no encoder."
                )
        features[row] = vector
    return features


def are_features(value: Any, support: Embedding) -> bool:
    """Whether this is a vector that an encoder could have given."""
    if not is_listed(value) or len(value) != support.size or isinstance(value, Mapping):
        return False
    return all(isinstance(item, float | np.floating) for item in np.asarray(value, object).tolist())


def _encode(name: Name, encoded: Any, support: Embedding, job: Job | None) -> Array:
    if inspect.isawaitable(encoded):
        if job is None:
            getattr(encoded, "close", int)()
            raise UnsupportedError(
                f"The encoder of {name!r} is async, and this call cannot await. Encode the column "
                f"first, and give its {support.size} features a row."
            )
        encoded = job.on_loop(lambda: encoded)
    if job is not None:
        job.check()
    vector = np.array(encoded, float)
    if vector.shape != support.shape or not np.isfinite(vector).all():
        raise InvalidValueError(
            f"The encoder of {name!r} must give {support.size} finite numbers; it gave shape "
            f"{vector.shape}{'' if np.isfinite(vector).all() else ' with some not finite'}."
        )
    return vector
