"""Pairs images with their masks by the words in their paths.

`imagesTr/liver_3_0000.nii.gz` and `labelsTr/liver_3.nii.gz` both come down to `liver 3`, once the words that only say
"image" or "mask" are taken out. What is left over in an image's name is its channel, and in a mask's its structure.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from scanshard.cases.finders import composed, loose
from scanshard.cases.given_splits import split_in
from scanshard.sources.rows import Mask

Words: TypeAlias = tuple[str, ...]
Role: TypeAlias = Literal["image", "mask"] | None

PICTURE_SUFFIX = re.compile(r"(\.ome)?\.(tiff?|png|jpe?g|bmp|gif|webp|dcm|dicom|ima)$", re.IGNORECASE)
_MASK_WORD = r"masks?|msk|labels?|labelmaps?|segs?|dseg|segmentations?|gts?|groundtruths?|truths?|annotations?|anno"
_IMAGE_WORD = r"images?|imgs?|imaging|volumes?|vol|scans?|dicoms?|nifti|photos?|originals?|inputs?|rawdata|derivatives"
_ROLE = re.compile(rf"(?:(?P<mask>{_MASK_WORD})|{_IMAGE_WORD})(?:tr|(?P<rest>ts|val?|\d+))?", re.IGNORECASE)
MAY_BE_A_MASK = "ma?sk|label|seg|gt|truth|anno"
_CHANNEL = re.compile(r"00\d\d")
_FURTHER = re.compile(r"(?:(?<=mask)|(?<=label)|(?<=seg))[ _-]\d+(?=\.[^/]+$)", re.IGNORECASE)
_MOST_CHANNELS = 16


@dataclass(frozen=True)
class Name:
    """A path, taken apart into the words by which it is paired."""

    path: str
    role: Role
    folder: Words
    spelt: Words  # the words of the file's name, as they are written
    whole_stem: Words  # with any words that repeat a folder's name
    is_sorted: bool  # whether it lies in a folder that is named for images or for masks

    @property
    def stem(self) -> Words:
        return tuple(map(loose, self.spelt))

    @property
    def words(self) -> Words:
        return self.folder + self.stem


def _parts(word: str) -> list[str]:
    """
    >>> _parts("leftMask"), _parts("JPEGImages"), _parts("imagesTr"), _parts("BraTS")
    (['left', 'Mask'], ['JPEG', 'Images'], ['imagesTr'], ['BraTS'])
    """
    parts = re.split(r"(?<=[A-Za-z])(?=[A-Z][a-z])", word)
    return parts if parts[1:] and any(map(_ROLE.fullmatch, parts)) and not _ROLE.fullmatch(word) else [word]


def _split(text: str) -> tuple[Role, Words]:
    """
    >>> _split("PET_mask"), _split("img0007"), _split("labelsTs")
    (('mask', ('PET',)), ('image', ('0007',)), ('mask', ('Ts',)))
    """
    roles, words = list[bool](), list[str]()
    found = re.findall(r"[^\W_]+", re.sub(r"(?i)ground[_ -]truth", "groundtruth", composed(text)))
    for word in (part for whole in found for part in _parts(whole)):
        match = _ROLE.fullmatch(word)
        roles += [bool(match["mask"])] if match else []
        words += [word] if not match else [match["rest"]] if match["rest"] else []
    return "mask" if any(roles) else "image" if roles else None, tuple(words)


def name_of(path: str, suffix: re.Pattern[str], start: int = 0, role: Role = None) -> Name:
    """Takes a path apart into words, leaving out its first `start` characters."""
    *folders, (own_role, spelt) = map(_split, suffix.sub("", path[start:]).split("/"))
    roles = [each for each, _ in folders if each]
    whole_stem = tuple(map(loose, spelt))
    for _, words in folders:  # `case1/case1_seg` says its case twice
        if words and tuple(map(loose, spelt[: len(words)])) == tuple(map(loose, words)):
            spelt = spelt[len(words) :]
    # The folder decides the role in `masks/img1.png`, and the file's name does in `images/1_mask.png`.
    is_in_masks = folders and folders[-1][0] == "mask" and not folders[-1][1][1:]
    found = role or ("mask" if is_in_masks else own_role) or (roles[-1] if roles else None)
    folder = tuple(loose(word) for _, words in folders for word in words)
    return Name(path, found, folder, spelt, whole_stem, bool(roles or role))


@dataclass
class Pairing:
    """Which masks belong to which images. A key of `masks_of` holds one image, or all the channels of one case."""

    names: dict[str, Name]
    masks_of: dict[tuple[str, ...], list[str]] = field(default_factory=dict)
    orphans: list[str] = field(default_factory=list)

    @property
    def masks(self) -> list[str]:
        return [path for path, name in self.names.items() if name.role == "mask"]

    def titled(self, masks_of: Mapping[str, Sequence[str]]) -> dict[str, list[Mask]]:
        """Where a case has a file for each structure, what is left of the files' names tells those apart."""
        has_several = any(masks[1:] for masks in masks_of.values())
        image_of = {mask: images[0] for images, masks in self.masks_of.items() for mask in masks}
        return {
            path: [Mask(self._title(mask, image_of[mask]) if has_several else "", mask) for mask in masks]
            for path, masks in masks_of.items()
        }

    def extra_words(self, mask: str, image: str) -> list[str]:
        """Returns the words of a mask's file name that are not in its image's path."""
        return [word for word in self.names[mask].spelt if loose(word) not in self.names[image].words]

    def _title(self, mask: str, image: str) -> str:
        own, known = _first_of(self.names[mask], self.names) or self.names[mask], set(self.names[image].words)
        return "_".join(word for word in (*own.folder, *own.spelt) if loose(word) not in known)

    def channel_names(self, images: Sequence[str]) -> list[str]:
        """Names the channels of one case by the words in which their paths differ."""
        words = [(*name.folder, *map(str.casefold, name.spelt)) for name in map(self.names.__getitem__, images)]
        shared = next((at for at, own in enumerate(zip(*words, strict=False)) if len(set(own)) > 1), None)
        return ["_".join(own[min(map(len, words)) if shared is None else shared :]) for own in words]

    def as_channels(self, images: Iterable[str], channels: Sequence[str]) -> Iterator[tuple[str, ...]]:
        """Gathers images that have no mask into cases, by channels that are known from other cases or from `_0000`."""
        cases: dict[Any, dict[str, str]] = defaultdict(dict)
        for name in map(self.names.__getitem__, images):
            whole = "_".join(("", *name.folder, *map(str.casefold, name.spelt)))
            endings = channels if channels[1:] else list(filter(_CHANNEL.fullmatch, name.spelt[-1:]))
            ending = max((each for each in endings if whole.endswith(f"_{each}")), key=len, default=None)
            key = whole.removesuffix(f"_{ending}") if ending else (name.path,)
            cases[key if ending not in cases.get(key, ()) else (name.path,)][ending or ""] = name.path
        # Without known channels, `case_0000` to `case_0009` are ten cases. Channels come in the same set many times.
        sets = [tuple(sorted(own)) for own in cases.values()]
        are_channels = channels[1:] or (sets[1:] and len(set(sets)) == 1 and len(sets[0]) <= _MOST_CHANNELS)
        for own in cases.values():
            yield from [tuple(own[each] for each in sorted(own))] if are_channels else zip(own.values())


def pair(
    paths: Collection[str],
    root: str,
    masks: str | None,
    *,
    suffix: re.Pattern[str],
    series: Collection[str] = (),
    drawn: Collection[str] = (),
    has_channels: bool = True,
) -> Pairing:
    """Pairs the images among the paths with their masks.

    `masks` is the folder of `--masks`, and `series` are folders of DICOM that also count as images.

    The paths in `drawn` are masks, whatever their names. With `has_channels`, several images may share a mask.
    """
    inside = f"{masks}/".removeprefix(f"{root}/") if masks else None
    files = [path for path in paths if suffix.search(path) and not (inside and path.startswith(inside))]
    tops = {path.partition("/")[0] if "/" in path else "" for path in (*files, *series)}
    start = len(f"{min(tops)}/") if len(tops) == 1 and min(tops) and not series else 0  # one folder holds everything
    names = {path: name_of(path, suffix, start, "image" if masks else None) for path in files}
    names |= {path: name_of(path, suffix, role="image") for path in series}
    for path in (path for path in paths if inside and path.startswith(inside) and suffix.search(path)):
        names[path] = name_of(path, suffix, len(inside or ""), "mask")
    names |= {path: name_of(path, suffix, start, "mask") for path in set(drawn).intersection(files)}
    found = Pairing(names)
    finder = _Finder([name for name in names.values() if name.role != "mask"], series, has_channels)
    unpaired = [name for name in names.values() if name.role == "mask"]
    finder.note_exact(unpaired)
    for mask in unpaired:
        if images := finder.images_of(mask) or ((first := _first_of(mask, names)) and finder.images_of(first)):
            found.masks_of.setdefault(tuple(sorted(each.path for each in images)), []).append(mask.path)
        else:
            found.orphans.append(mask.path)
    return found


def _first_of(mask: Name, names: Mapping[str, Name]) -> Name | None:
    """The mask `a_mask.png`, for a further one of the same thing that is called `a_mask_1.png`."""
    path = _FURTHER.sub("", mask.path)
    return names.get(path) if path != mask.path else None


class _Finder:
    """Tries the surest ways of pairing first. No way pairs two names that differ in a number."""

    def __init__(self, images: Sequence[Name], series: Collection[str], has_channels: bool) -> None:
        self._has_channels = has_channels
        self._exact: dict[Words, list[Name]] = defaultdict(list)
        self._longer: dict[Words, list[Name]] = defaultdict(list)
        self._in_folder: dict[Words, list[Name]] = defaultdict(list)
        self._by_stem: dict[Words, list[Name]] = defaultdict(list)
        for image in images:
            self._exact[image.words].append(image)
            self._in_folder[image.folder].append(image)
            is_channel = has_channels and any(map(_CHANNEL.fullmatch, image.spelt[-1:]))
            for stem in {image.stem, image.whole_stem, image.stem[:-1] if is_channel else image.stem}:
                self._by_stem[stem].append(image)
            for length in range(0 if image.path in series else len(image.folder), len(image.words)):
                rest = image.words[length : -1 if is_channel else None]
                if image.path in series or not _has_number(rest):
                    self._longer[image.words[:length]].append(image)
        self._taken: set[str] = set()
        self._sure_folders: set[Words] = set()

    def note_exact(self, masks: Sequence[Name]) -> None:
        for mask in masks:
            self._taken.update(image.path for image in self._exact.get(mask.words, ()))
            self._sure_folders.update([mask.folder] if mask.words in self._exact else [])

    def images_of(self, mask: Name) -> list[Name]:
        most = _MOST_CHANNELS if self._has_channels else 1
        return next((found for found in self._ways(mask) if 0 < len(found) <= most), [])

    def _ways(self, mask: Name) -> Iterator[list[Name]]:
        yield self._exact.get(mask.words, [])
        yield [image for image in self._longer.get(mask.words, ()) if image.path not in self._taken]
        for length in range(len(mask.words) - 1, -1, -1):
            if not mask.words[length].isdecimal():
                yield self._exact.get(mask.words[:length], [])
        for stem in (mask.whole_stem, mask.stem) if mask.is_sorted and mask.stem else ():
            alike = [image for image in self._by_stem.get(stem, ()) if _may_pair(image, mask)]
            below = [image for image in alike if mask.folder and image.folder[-len(mask.folder) :] == mask.folder]
            yield from (own for own in (alike, below) if len({image.folder for image in own}) == 1)
        # The folder is the case, and its files are named for what they are: `ct.nii` and `masks/liver.nii`.
        beside = self._in_folder.get(mask.folder, [])
        is_a_case = mask.folder or len(self._in_folder) == len(beside) == 1
        if is_a_case and mask.folder not in self._sure_folders and not any(_has_number(each.stem) for each in beside):
            yield beside if self._is_one_case(mask, beside) else []

    def _is_one_case(self, mask: Name, images: Sequence[Name]) -> bool:
        return not split_in("/".join(mask.folder[-1:])) and not any(each.is_sorted for each in images[1:])


def _has_number(words: Words) -> bool:
    """Whether a word numbers a case, as `7` and `case7` do. `T1` and `T2w` are names and do not count."""
    return any(re.search(r"\d", word) and not re.fullmatch(r"t[12][a-z]*|b\d+", word) for word in words)


def _may_pair(image: Name, mask: Name) -> bool:
    splits = {split_in(" ".join(each.folder).replace("ts", "test")) for each in (image, mask)} - {None}
    numbers = [{word for word in each.folder if word.isdecimal()} for each in (image, mask)]
    return len(splits) < 2 and (not all(numbers) or numbers[0] == numbers[1])
