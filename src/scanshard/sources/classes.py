"""Turns the text of label cells into classes."""

from collections.abc import Mapping

from scanshard.support.errors import ScanshardError

BINARY_CLASSES = ["0", "1"]
_TRUTH_WORDS = {"true": 1, "yes": 1, "y": 1, "t": 1, "false": 0, "no": 0, "n": 0, "f": 0}
_GAPS = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}


def number_in(cell: str) -> float | None:
    """The number that a cell spells, if any.

    >>> [number_in(cell) for cell in ("1.0", "0,5", "TRUE", "no", "cat", "nan")]
    [1.0, 0.5, 1.0, 0.0, None, None]
    """
    word = cell.casefold()
    if word in _TRUTH_WORDS:
        return float(_TRUTH_WORDS[word])
    try:
        number = float(word.replace(",", "."))
    except ValueError:
        return None
    return number if abs(number) < float("inf") and "_" not in word else None


def classes_of(places: Mapping[str, str], column: str) -> tuple[list[str], dict[str, int]]:
    """The class names, and each spelling's class. `places` says where each spelling first stands.

    Spellings of a gap are left out. `None` or `NA` is a gap among numbers, but may be a class among words.
    """
    cells = [cell for cell in places if cell]
    numbers = {cell: number_in(cell) for cell in cells if cell.casefold() not in _GAPS}
    known = {cell: number for cell, number in numbers.items() if number is not None}

    def refuse(cell: str, problem: str) -> ScanshardError:
        return ScanshardError(f"{places[cell]}: '{cell}' in column '{column}' {problem}")

    if len(known) == len(numbers):
        for cell, number in known.items():
            if not number.is_integer():
                raise refuse(cell, "is a measurement, not a class. Bin the values, or choose another --label-column.")
        values = [0.0, 1.0] if set(known.values()) <= {0, 1} else sorted(set(known.values()))
        return [str(int(value)) for value in values], {cell: values.index(known[cell]) for cell in known}

    words = [cell for cell in numbers if cell not in known]
    if len(words) == 1 and set(known.values()) == {0, 1} and all(cell[0].isdigit() for cell in known):
        raise refuse(words[0], "stands among 0s and 1s. Correct it, or leave the cell empty for no label.")
    spellings: dict[str, str] = {}
    for cell in cells:
        other = spellings.setdefault(cell.casefold(), cell)
        if other != cell:
            raise refuse(cell, f"differs from '{other}' only in case. Spell each class one way.")
    names = sorted(cells)
    return names, {name: index for index, name in enumerate(names)}
