"""The ways in which a table's cell can name inputs: by file, by folder, by header, or by several cells together."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Protocol

from scanshard.support.hashing import pseudonym

Matches = dict[str, Sequence[str]]  # from a cell to what it names
PARTS_JOINED_BY = "\x1f"

_LONGEST_PADDING = 12


class Finder(Protocol):
    """One way of reading cells as names of inputs."""

    by: str  # what a cell names, such as "file" or "patient"

    def match(self, cells: Collection[str]) -> Matches:
        """Leaves out the cells that name nothing."""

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

    def __init__(self, key: str, headers: Mapping[str, Mapping[str, object]]) -> None:
        self.by = key
        self._paths = defaultdict(list)
        for path, header in headers.items():
            if header.get(key):
                self._paths[header[key]].append(path)

    def match(self, cells: Collection[str]) -> Matches:
        found: Matches = {}
        for cell in cells if self._paths else ():
            # A spreadsheet drops the zeros in front of a patient's number.
            widths = range(len(cell) + 1, _LONGEST_PADDING + 1) if self.by == "patient" and cell.isdecimal() else ()
            padded = [spelling for width in widths if (spelling := cell.zfill(width)) not in cells]
            known = [paths for each in (cell, *padded) if (paths := self._paths.get(pseudonym(self.by, each)))]
            if len(known) == 1 or pseudonym(self.by, cell) in self._paths:
                found[cell] = known[0]
        return found

    def inputs(self, found: Sequence[str]) -> Sequence[str]:
        return found


class FileFinder:
    """Finds files by path or by name, with or without the extension."""

    by = "file"

    def __init__(self, paths: Iterable[str], root: str) -> None:
        self._paths, self._folder = list(paths), f"/{root.rpartition('/')[2]}/"
        self._spellings: list[dict[str, list[str]]] = [defaultdict(list) for _ in range(4)]
        for path in self._paths:
            whole = unicodedata.normalize("NFC", path)  # macOS stores accents apart from their letters
            bare = self._bare(whole)
            # A file at the top is found by its name, so that a namesake in a folder shows up as a doubt.
            forms = (whole, bare) if "/" in whole else ("", "")
            names = (each.rpartition("/")[2] for each in (whole, bare))
            for spellings, form in zip(self._spellings, (*forms, *names), strict=True):
                if form:
                    spellings[form].append(path)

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
        return re.sub(r"\.[A-Za-z]\w*$", "", path)  # a UID's last number is no extension

    def _exactly(self, cell: str) -> Sequence[str]:
        name = cell.replace("\\", "/").removesuffix("/")
        found = self._find(name.removeprefix("./"), from_top=name.startswith("./"))
        if not found and self._folder in f"/{name}":  # written from above the source folder
            found = self._find(f"/{name}".rpartition(self._folder)[2], from_top=True)
        return found

    def _find(self, name: str, from_top: bool) -> Sequence[str]:
        for spellings in self._spellings:
            if name in spellings:
                paths = spellings[name]
                return [path for path in paths if "/" not in path] if from_top and "/" not in name else paths
        return ()

    def _loosely(self, cell: str) -> Sequence[str]:
        """Overlooks case, another picture's extension, lost zeros, and folders that only one of the two paths has."""
        parts = _loose_parts(_PICTURE_EXTENSION.sub("", cell))
        for start in range(len(parts)):
            if paths := self._by_ending.get(parts[start:]):
                whole = [path for path in paths if path.count("/") == len(parts) - start - 1]
                return whole if start else paths
        return ()

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[str]]:
        endings = defaultdict(list)
        for path in self._paths:
            parts = _loose_parts(self._bare(unicodedata.normalize("NFC", path)))
            for start in range(len(parts)):
                endings[parts[start:]].append(path)
        return endings


class FolderFinder(FileFinder):
    """Finds folders by path or by name. A folder stands for every file below it."""

    by = "folder"

    def __init__(self, paths: Iterable[str], root: str) -> None:
        self._files = defaultdict(list)
        for path in paths:
            names = path.split("/")[:-1]
            for depth, name in enumerate(names):
                if name not in names[:depth]:  # unpacking an archive often gives a folder inside its namesake
                    self._files["/".join(names[: depth + 1])].append(path)
        super().__init__(self._files, root)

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
            words = _words(re.sub(r"\.[A-Za-z]\w*$", "", path))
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


_PICTURE_EXTENSION = re.compile(r"\.(dcm|dicom|ima|png|jpe?g|bmp|gif|tiff?|webp)$", re.IGNORECASE)


def loose(name: str) -> str:
    """A name without what a spreadsheet or a typist changes: case, leading zeros and `.0`."""
    number = re.fullmatch(r"0*(\d+)(\.0)?", name)
    return number[1] if number else name.casefold()


def _loose_parts(path: str) -> tuple[str, ...]:
    return tuple(map(loose, path.replace("\\", "/").strip("/").split("/")))


def _words(text: str) -> list[str]:
    return [loose(word) for word in re.findall(r"\d+|[^\W\d_]+", text)]
