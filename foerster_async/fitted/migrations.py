"""Brings the records of models and sources from formats 1 and 2 to today's, as plain data.

The reader calls `model_from_2` on each such model, also those inside a source. Format 1 differs
from format 2 only by fields that it lacks, which take their defaults. The records of the problem
and the program have their own steps, in `compiler/migration.py`.
Format 3 needs none: it lacks only two settings of `GSDM`, whose fields give their former values.
"""

from typing import Any

Record = dict[str, Any]

_OLD_OPTIMIZER = "momentum", "square", "tile_momentum", "tile_square", "axes", "spread"
_SOURCE_FIELDS = {
    "plan": "settings",
    "reach": "margins",
    "origin": "initial_moments",
    "spare": "reusable_rows",
}


def model_from_2(model: Record) -> None:
    """Changes the record in place."""
    # The optimizer's arrays had another layout. Without them, training starts its moments afresh.
    state = model["state"]
    state["pairs"] = [pair for pair in state["pairs"] if pair[0] not in _OLD_OPTIMIZER]
    if model["backend"]["type"] == "Flow":  # its layers differ from those of today's
        model["backend"]["type"] = "FormatOneFlow"
    model["detector"] = model.pop("familiar") | {"type": "NoveltyDetector"}
    provenance = model["provenance"]
    if provenance["bank"] == "source":  # which stood where a bank's fingerprint does
        provenance |= {"bank": None, "from_source": True}


def source_from_2(source: Record) -> None:
    """Changes the record in place. Only names differ."""
    for old, new in _SOURCE_FIELDS.items():
        source[new] = source.pop(old)
    source["settings"]["type"] = "Settings"
