"""Advice for text that stands where a number belongs."""

import re


def spells_a_number(item: object) -> bool:
    try:
        return isinstance(item, str) and float(item) is not None
    except ValueError:
        return False


def repair_for_text(text: str) -> str:
    """Sentences, each after a space, on how a file that holds this cell should have been read."""
    convert = " Convert text to numbers first."
    if spells_a_number(text):
        return convert
    if re.fullmatch(r"[-+]?[.,]?\d[\d.,' ]*", text.strip()):
        return f"{convert} A file may need decimal=',' or thousands=."
    if re.fullmatch(r"[<>≤≥]=? ?-?[\d.,]+|[\d.,]+ ?\+", text.strip()):
        return f"{convert} For a value that is only known to pass a limit, use fa.between."
    return f"{convert} If it marks a gap, read with na_values={[text]}."
