"""Reads the examples' tables of counts, in the forms that spreadsheets save them."""

import argparse
import csv
import re
import warnings
from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).with_name("data")


class TableError(ValueError):
    pass


def read_counts(path, key, value):
    """A dict from the whole numbers under the heading `key` to those under `value`.

    An empty cell under `value` becomes None. Other columns and empty rows are ignored.
    """
    try:
        # pandas only warns when it drops the cells of a row that is too long.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(
                path, sep=None, engine="python", dtype=str, encoding="utf-8-sig", index_col=False
            )
    except (OSError, ValueError, csv.Error, pd.errors.ParserWarning) as error:
        raise TableError(f"{path} is not a table of UTF-8 text: {error}") from None
    table.columns = ["_".join(heading.lower().replace("-", " ").split()) for heading in table]
    if any(list(table).count(heading) != 1 for heading in (key, value)):
        raise TableError(
            f"{path} needs one heading {key!r} and one {value!r} in its first line, with no title "
            f"above them. It has {list(table)}."
        )
    counts = {}
    for cells in table[[key, value]].fillna("").itertuples(index=False):
        first, second = map(_count, [path] * 2, (key, value), cells)
        if (first is None and second is not None) or first in counts:
            raise TableError(f"{path}: the row {list(cells)} needs a {key!r} of its own.")
        if first is not None:
            counts[first] = second
    if set(counts.values()) <= {None}:
        raise TableError(f"{path} has no values under {value!r}.")
    return dict(sorted(counts.items()))


def _count(path, heading, cell):
    text = cell.strip()
    # 7.000 and 7,000 are seven in some countries and seven thousand in others.
    unambiguous = re.fullmatch(r"\d{1,15}(\.0)?|\d(\.\d+)?[eE]\+?\d\d?", text)
    if text and not (unambiguous and float(text).is_integer()):
        raise TableError(
            f"{path}: {cell!r} under {heading!r} is not a count. Write digits alone, with no "
            "separators, and leave the cell empty where there is none."
        )
    return int(float(text)) if text else None


def option(parser, name, read):
    """Adds `--data`, whose mistakes end the program with their message."""

    def checked(path):
        try:
            return read(path)
        except TableError as error:
            raise argparse.ArgumentTypeError(error) from None

    parser.add_argument("--data", type=checked, default=str(FOLDER / name), help="a CSV file")
