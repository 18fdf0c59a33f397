"""The ways in which a table's cell can name inputs: by file, by folder, by header, or by several cells together."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from scanshard.cases.patients import named_patients
from scanshard.sources.rows import Cases
from scanshard.support.columns import ByPath, Names, PositionsByKey
from scanshard.support.hashing import pseudonym

Matches = dict[str, Sequence[int]]  # from a cell to the positions of what it names
PARTS_JOINED_BY = "\x1f"

_LONGEST_PADDING = 12


class Finder:
    """One way of reading cells as names of inputs."""

    by = "id"  # what a cell names, such as "file" or "patient"

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def match(self, cells: Collection[str]) -> Matches:
        """Returns what each cell names. Cells that name nothing are left out. This one takes only exact ids."""
        return {name: [at] for at, name in enumerate(self.names) if name in cells}

    def inputs(self, found: Sequence[int]) -> Sequence[int] | None:
        """The positions of the inputs behind one match. Returns None if the cell could mean several things."""
        return found


class HeaderFinder(Finder):
    """Finds files by a UID or a patient's id. `ids` gives those of each."""

    def __init__(self, by: str, ids: Callable[[], ByPath[Collection[str]]]) -> None:
        self.by, self._ids = by, ids

    def match(self, cells: Collection[str]) -> Matches:
        found: Matches = {}
        for cell in cells if self._by_id else ():
            # A spreadsheet drops the zeros in front of a patient's number.
            widths = range(len(cell) + 1, _LONGEST_PADDING + 1) if self.by == "patient" and cell.isdecimal() else ()
            padded = [own for width in widths if (own := cell.zfill(width)) not in cells and own in self._by_id]
            if cell in self._by_id or len(padded) == 1:
                found[cell] = self._by_id[cell if cell in self._by_id else padded[0]]
        return found

    @cached_property
    def _by_id(self) -> Matches:
        ids, parts = self._ids(), defaultdict(list)
        if any(ids.values):
            rows = np.split(np.argsort(ids.codes, kind="stable").astype(np.int32), np.cumsum(ids.counts())[:-1])
            for own, positions in zip(ids.values, rows, strict=True):
                for id in own:
                    parts[id].append(positions)
        return {id: np.concatenate(own).data for id, own in parts.items()}


class InstanceFinder(Finder):
    """Finds files by their SOPInstanceUID, of which planning keeps only the pseudonym."""

    by = "instance"

    def __init__(self, instances: NDArray[np.bytes_]) -> None:
        self._instances = instances

    def match(self, cells: Collection[str]) -> Matches:
        cells = list(cells)
        wanted = np.array([bytes.fromhex(pseudonym("instance", cell)) for cell in cells], self._instances.dtype)
        order = np.argsort(self._instances, kind="stable").astype(np.int32)
        starts, stops = (self._instances.searchsorted(wanted, side, order).tolist() for side in ("left", "right"))
        return {
            cell: order[start:stop].data for cell, start, stop in zip(cells, starts, stops, strict=True) if start < stop
        }


class FileFinder(Finder):
    """Finds files by path or by name, with or without the extension."""

    by = "file"

    def __init__(self, paths: Sequence[str], root: str) -> None:
        self.names, self._folder = paths, f"/{root.rpartition('/')[2]}/"
        self._indexes: dict[Hashable, PositionsByKey] = {}  # each is made when a cell first needs it

    def match(self, cells: Collection[str]) -> Matches:
        found = {cell: paths for cell in cells if (paths := self._exactly(cell))}
        taken = {paths[0] for paths in found.values() if len(paths) == 1}
        if len(found) == len(cells) or len(taken) == len(self.names):
            return found
        # A looser match counts only for a file that no other cell claims.
        loose = {cell: paths for cell in cells if cell not in found and (paths := self._loosely(cell))}
        claims = Counter(paths[0] for paths in loose.values())
        return found | {cell: paths for cell, paths in loose.items() if claims[paths[0]] == 1 and paths[0] not in taken}

    def inputs(self, found: Sequence[int]) -> Sequence[int] | None:
        return found if len(found) == 1 else None

    def _bare(self, path: str) -> str:
        return _without_extension(path)

    def _exactly(self, cell: str) -> Sequence[int]:
        name = cell.replace("\\", "/").removesuffix("/")
        found = self._find(name.removeprefix("./"), from_top=name.startswith("./"))
        if not found and self._folder in f"/{name}":  # written from above the source folder
            found = self._find(f"/{name}".rpartition(self._folder)[2], from_top=True)
        return found

    def _find(self, name: str, from_top: bool) -> Sequence[int]:
        is_path = "/" in name
        for is_bare in (False, True) if name else ():
            if paths := self._index((is_path, is_bare), partial(self._spelling, is_path, is_bare))[name]:
                return [at for at in paths if "/" not in self.names[at]] if from_top and not is_path else paths
        return ()

    def _loosely(self, cell: str) -> Sequence[int]:
        """Overlooks case, another picture's extension, lost zeros, and folders that only one of the two paths has."""
        parts = _loose_parts(_PICTURE_EXTENSION.sub("", cell))
        for count in range(min(len(parts), self._most_parts), 0, -1) if parts[-1:] in self._by_ending(1) else ():
            if paths := self._by_ending(count)[parts[-count:]]:
                return paths if count == len(parts) else [at for at in paths if self.names[at].count("/") == count - 1]
        return ()

    def _spelling(self, is_path: bool, is_bare: bool, path: str) -> str:
        name = path if is_path else path.rpartition("/")[2]
        return self._bare(composed(name)) if is_bare else composed(name)

    def _by_ending(self, count: int) -> PositionsByKey:
        def ending(path: str) -> tuple[str, ...]:
            return _loose_parts(self._spelling(count > 1, True, path))[-count:]

        return self._index(count, ending)

    def _index(self, name: Hashable, key_of: Callable[[str], Hashable]) -> PositionsByKey:
        if name not in self._indexes:
            self._indexes[name] = PositionsByKey(self.names, key_of)
        return self._indexes[name]

    @cached_property
    def _most_parts(self) -> int:
        return max(path.count("/") + path.count("\\") for path in self.names) + 1


class FolderFinder(FileFinder):
    """Finds folders by path or by name. A folder stands for every file below it."""

    by = "folder"

    def __init__(self, paths: Names, root: str) -> None:
        self._files, folders = paths, dict[str, None]()
        for names in (parent.split("/")[:-1] for parent in paths.parents.values):
            # An unpacked archive often repeats its folder's name.
            folders |= {"/".join(names[: at + 1]): None for at, name in enumerate(names) if name not in names[:at]}
        super().__init__(list(folders), root)

    def inputs(self, found: Sequence[int]) -> Sequence[int] | None:
        return self._files.below(self.names[found[0]]) if len(found) == 1 else None

    def _bare(self, path: str) -> str:
        return path


class PartsFinder(Finder):
    """Finds files by several cells that stand in their path in order, as 49 and 7 do in `049/brain/7.jpg`."""

    by = "file"

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_ends = defaultdict(list)
        for at, path in enumerate(paths):
            words = _words(_without_extension(path))
            for first in set(words[:-1]):
                self._by_ends[first, words[-1]].append((at, words))

    def match(self, cells: Collection[str]) -> Matches:
        return {cell: paths for cell in cells if (paths := list(self._find(cell)))}

    def _find(self, cell: str) -> Iterator[int]:
        parts = [_words(_PICTURE_EXTENSION.sub("", part)) for part in cell.split(PARTS_JOINED_BY)]
        wanted = " (.* )?".join(" ".join(part) for part in parts)
        for at, words in self._by_ends.get((parts[0][0], parts[-1][-1]), ()) if all(parts) else ():
            if re.search(f"(^| ){wanted}$", " ".join(words)):
                yield at


def file_finders(root: str, cases: Cases, instances: NDArray[np.bytes_] | None = None) -> list[Finder]:
    """Returns every way of finding these cases."""

    def ids(key: str) -> ByPath[Collection[str]]:
        own: ByPath[Collection[str]] = cases.map(
            lambda case: {case.header.get(name) or "" for name in (key, f"{key} alias")} - {""}
        )
        if key != "patient":
            return own
        named = named_patients(cases.paths)
        return own.divided(named.codes, lambda found, at: {*found, named.values[at]} - {""})

    by_header = [HeaderFinder(key, partial(ids, key)) for key in ("series", "study", "patient", "slide", "sample")]
    by_instance = [] if instances is None else [InstanceFinder(instances)]
    return [FileFinder(cases.paths, root), *by_instance, *by_header, FolderFinder(cases.paths, root)]


_PICTURE_EXTENSION = re.compile(
    r"\.(nii(\.gz)?|nrrd|dcm|dicom|ima|png|jpe?g|bmp|gif|tiff?|webp|svs|ndpi|mrxs)$", re.IGNORECASE
)
_EXTENSION = re.compile(r"(\.nii)?\.[A-Za-z]\w*$")  # so the last number of a UID is not an extension
_NUMBER = re.compile(r"0*(\d+)(\.0)?")


def _without_extension(path: str) -> str:
    dot = len(path) - 7 if path.endswith(".nii.gz") else path.rfind(".")
    return path[:dot] if dot >= 0 and _EXTENSION.match(path, dot) else path


def composed(name: str) -> str:
    """macOS stores accents apart from their letters."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def loose(name: str) -> str:
    """A name without what a spreadsheet or a typist changes: case, leading zeros and `.0`."""
    number = _NUMBER.fullmatch(name)
    return number[1] if number else composed(name).casefold()


def _loose_parts(path: str) -> tuple[str, ...]:
    return tuple(map(loose, path.replace("\\", "/").strip("/").split("/")))


def _words(text: str) -> list[str]:
    return [loose(word) for word in re.findall(r"\d+|[^\W\d_]+", text)]
