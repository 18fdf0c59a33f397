"""The ways in which a table's cell can name inputs: by file, by folder, by header, or by several cells together."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

from scanshard.support.hashing import pseudonym
from scanshard.support.lookup import NamesByKey

Matches = dict[str, Sequence[str]]  # from a cell to what it names
PARTS_JOINED_BY = "\x1f"

_LONGEST_PADDING = 12


class Finder(Protocol):
    """One way of reading cells as names of inputs."""

    by: str  # what a cell names, such as "file" or "patient"

    def match(self, cells: Collection[str]) -> Matches:
        """Returns what each cell names. Cells that name nothing are left out."""

    def inputs(self, found: Sequence[str]) -> Sequence[str] | None:
        """The inputs behind one match. Returns None if the cell could mean several things."""


class ExactFinder:
    """Finds records by their ids, spelled exactly."""

    by = "id"

    def __init__(self, ids: Collection[str]) -> None:
        self._ids = ids

    def match(self, cells: Collection[str]) -> Matches:
        return {cell: [cell] for cell in cells if cell in self._ids}

    def inputs(self, found: Sequence[str]) -> Sequence[str]:
        return found


class HeaderFinder:
    """Finds files by a UID or a patient id, of which planning knows only the pseudonym."""

    def __init__(self, key: str, paths: Sequence[str], headers: Mapping[str, Mapping[str, Any]]) -> None:
        self.by, self._paths, self._headers = key, paths, headers

    def match(self, cells: Collection[str]) -> Matches:
        found: Matches = {}
        for cell in cells if self._by_id.has_keys else ():
            # A spreadsheet drops the zeros in front of a patient's number.
            widths = range(len(cell) + 1, _LONGEST_PADDING + 1) if self.by == "patient" and cell.isdecimal() else ()
            padded = [spelling for width in widths if (spelling := cell.zfill(width)) not in cells]
            exact, *others = (self._by_id[pseudonym(self.by, each)] for each in (cell, *padded))
            if exact or sum(map(bool, others)) == 1:
                found[cell] = exact or max(others)
        return found

    @cached_property
    def _by_id(self) -> NamesByKey:
        return NamesByKey(self._paths, lambda path: self._headers[path].get(self.by) or None)

    def inputs(self, found: Sequence[str]) -> Sequence[str]:
        return found


class FileFinder:
    """Finds files by path or by name, with or without the extension."""

    by = "file"

    def __init__(self, paths: Sequence[str], root: str) -> None:
        self._paths, self._folder = paths, f"/{root.rpartition('/')[2]}/"
        self._indexes: dict[Hashable, NamesByKey] = {}  # each is made when a cell first needs it

    def match(self, cells: Collection[str]) -> Matches:
        found = {cell: paths for cell in cells if (paths := self._exactly(cell))}
        taken = {paths[0] for paths in found.values() if len(paths) == 1}
        if len(found) == len(cells) or len(taken) == len(self._paths):
            return found
        # A looser match counts only for a file that no other cell claims.
        loose = {cell: paths for cell in cells if cell not in found and (paths := self._loosely(cell))}
        claims = Counter(paths[0] for paths in loose.values())
        return found | {cell: paths for cell, paths in loose.items() if claims[paths[0]] == 1 and paths[0] not in taken}

    def inputs(self, found: Sequence[str]) -> Sequence[str] | None:
        return found if len(found) == 1 else None

    def _bare(self, path: str) -> str:
        return _without_extension(path)

    def _exactly(self, cell: str) -> Sequence[str]:
        name = cell.replace("\\", "/").removesuffix("/")
        found = self._find(name.removeprefix("./"), from_top=name.startswith("./"))
        if not found and self._folder in f"/{name}":  # written from above the source folder
            found = self._find(f"/{name}".rpartition(self._folder)[2], from_top=True)
        return found

    def _find(self, name: str, from_top: bool) -> Sequence[str]:
        is_path = "/" in name
        for is_bare in (False, True) if name else ():
            if paths := self._index((is_path, is_bare), partial(self._spelling, is_path, is_bare))[name]:
                return [path for path in paths if "/" not in path] if from_top and not is_path else paths
        return ()

    def _loosely(self, cell: str) -> Sequence[str]:
        """Overlooks case, another picture's extension, lost zeros, and folders that only one of the two paths has."""
        parts = _loose_parts(_PICTURE_EXTENSION.sub("", cell))
        for count in range(min(len(parts), self._most_parts), 0, -1) if parts[-1:] in self._by_ending(1) else ():
            if paths := self._by_ending(count)[parts[-count:]]:
                return paths if count == len(parts) else [path for path in paths if path.count("/") == count - 1]
        return ()

    def _spelling(self, is_path: bool, is_bare: bool, path: str) -> str:
        name = path if is_path else path.rpartition("/")[2]
        name = name if name.isascii() else unicodedata.normalize("NFC", name)  # macOS stores accents apart from letters
        return self._bare(name) if is_bare else name

    def _by_ending(self, count: int) -> NamesByKey:
        def ending(path: str) -> tuple[str, ...]:
            return _loose_parts(self._spelling(count > 1, True, path))[-count:]

        return self._index(count, ending)

    def _index(self, name: Hashable, key_of: Callable[[str], Hashable]) -> NamesByKey:
        if name not in self._indexes:
            self._indexes[name] = NamesByKey(self._paths, key_of)
        return self._indexes[name]

    @cached_property
    def _most_parts(self) -> int:
        return max(path.count("/") + path.count("\\") for path in self._paths) + 1


class FolderFinder(FileFinder):
    """Finds folders by path or by name. A folder stands for every file below it."""

    by = "folder"

    def __init__(self, paths: Iterable[str], root: str) -> None:
        self._files: dict[str, list[str]] = defaultdict(list)
        for parent, own in itertools.groupby(paths, lambda path: path[: path.rfind("/") + 1]):
            names, files = parent.split("/")[:-1], list(own)
            for depth, name in enumerate(names):
                if name not in names[:depth]:  # an unpacked archive often repeats its folder's name
                    self._files["/".join(names[: depth + 1])] += files
        super().__init__(list(self._files), root)

    def inputs(self, found: Sequence[str]) -> Sequence[str] | None:
        return self._files[found[0]] if len(found) == 1 else None

    def _bare(self, path: str) -> str:
        return path


class PartsFinder:
    """Finds files by several cells that stand in their path in order, as 49 and 7 do in `049/brain/7.jpg`."""

    by = "file"

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_ends = defaultdict(list)
        for path in paths:
            words = _words(_without_extension(path))
            for first in set(words[:-1]):
                self._by_ends[first, words[-1]].append((path, words))

    def match(self, cells: Collection[str]) -> Matches:
        return {cell: paths for cell in cells if (paths := list(self._find(cell)))}

    def inputs(self, found: Sequence[str]) -> Sequence[str]:
        return found

    def _find(self, cell: str) -> Iterator[str]:
        parts = [_words(_PICTURE_EXTENSION.sub("", part)) for part in cell.split(PARTS_JOINED_BY)]
        wanted = " (.* )?".join(" ".join(part) for part in parts)
        for path, words in self._by_ends.get((parts[0][0], parts[-1][-1]), ()) if all(parts) else ():
            if re.search(f"(^| ){wanted}$", " ".join(words)):
                yield path


_PICTURE_EXTENSION = re.compile(
    r"\.(nii(\.gz)?|nrrd|dcm|dicom|ima|png|jpe?g|bmp|gif|tiff?|webp|svs|ndpi|mrxs)$", re.IGNORECASE
)
_EXTENSION = re.compile(r"(\.nii)?\.[A-Za-z]\w*$")  # so the last number of a UID is not an extension
_NUMBER = re.compile(r"0*(\d+)(\.0)?")


def _without_extension(path: str) -> str:
    dot = len(path) - 7 if path.endswith(".nii.gz") else path.rfind(".")
    return path[:dot] if dot >= 0 and _EXTENSION.match(path, dot) else path


def loose(name: str) -> str:
    """A name without what a spreadsheet or a typist changes: case, leading zeros and `.0`."""
    number = _NUMBER.fullmatch(name)
    return number[1] if number else name.casefold()


def _loose_parts(path: str) -> tuple[str, ...]:
    return tuple(map(loose, path.replace("\\", "/").strip("/").split("/")))


def _words(text: str) -> list[str]:
    return [loose(word) for word in re.findall(r"\d+|[^\W\d_]+", text)]
