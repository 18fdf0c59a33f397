"""Probes and reads raw input: a little in this process, and much in worker processes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.stored import Stored
from scanshard.fields.base import Parsed
from scanshard.formats.records.example import decode_example
from scanshard.models.running import batched
from scanshard.shards.encoding import Announce, encoded_items, probed
from scanshard.shards.inputs import Prober
from scanshard.shards.volumes import Row, StoredCase
from scanshard.sources import is_custom_kind, modules_of, open_source
from scanshard.sources.base import Item, Reject, Source
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, SkippedInput
from scanshard.support.host import on_leaving, process_settings
from scanshard.support.processes import Workers
from scanshard.support.threads import map_ahead, usable_cores

MISSING = "the file is missing"  # in the reason of each reader, for a file that has left since it was listed
_FILES_WORTH_WORKERS, _BYTES_WORTH_WORKERS = 1000, 2**27  # less is done in the time that they take to start
_FILES_A_CALL, _BYTES_A_CALL = 100, 2**23
_MOST_WORKERS = 32  # this process could not take in what more would give
_LARGEST_ITEM = 2**26  # in bytes; a worker holds all of an item's records, and this process streams them


class Read(NamedTuple):
    """One record. A worker gives what each model takes of its image, in place of the image."""

    row: Row
    features: Callable[[], Parsed]
    prepared: Sequence[tuple[Preprocessing, Any]] = ()


class Reader:
    """Reads one source. Its workers end with the public function that started them."""

    def __init__(self, kind: str, root: str, options: ConvertOptions, threads: int | None = None) -> None:
        """With `threads`, it has only so many, and no workers."""
        self._kind, self._root, self._options = kind, root, options
        self.ahead = max(threads or usable_cores(), storage.requests_ahead(root))
        self._workers = Workers([__name__, *modules_of(kind)], min(usable_cores(), _MOST_WORKERS))
        self._may_spread = not threads and self._workers.count > 1 and not is_custom_kind(kind)
        if self._may_spread:
            on_leaving(self._workers.close)

    def probed(self, function: Prober, root: str, paths: Sequence[str], arguments: Mapping[str, Any]) -> Iterator[Any]:
        if not (self._may_spread and len(paths) >= _FILES_WORTH_WORKERS):
            return map_ahead(lambda path: probed(function, root, path, arguments), paths, self.ahead)
        return self._spread(partial(_probed, function, root, arguments), batched(paths, _FILES_A_CALL))

    def records(
        self, source: Source, items: Sequence[Item], forms: Sequence[Preprocessing]
    ) -> Iterator[tuple[Item, Iterable[Read]]]:
        """Yields each item with its records, which may end in a reject. Workers read only images, for the `forms`."""
        made = max(sum(4 * math.prod(form.shape) for form in forms), _BYTES_A_CALL / _FILES_A_CALL)
        sizes = [max(item.weight, item.records * made) for item in items]
        if forms and self._may_spread and sum(sizes) >= _BYTES_WORTH_WORKERS and max(sizes) <= _LARGEST_ITEM:
            read = partial(_prepared, self._kind, self._root, self._options, forms)
            return zip(items, map(_taken, self._spread(read, _calls(items, sizes))), strict=True)
        found = encoded_items(source, items, self._options, self.ahead, if_missing=MISSING)
        return ((item, (Read(row, partial(decode_example, payload)) for row, payload in own)) for item, own in found)

    def _spread(self, function: Callable[..., list[Any]], batches: Iterable[Any]) -> Iterator[Any]:
        call = partial(self._workers.call, function)
        return itertools.chain.from_iterable(map_ahead(call, batches, 3 * self._workers.count))


def _calls(items: Sequence[Item], sizes: Sequence[float]) -> Iterator[list[Item]]:
    numbers = (total // _BYTES_A_CALL for total in itertools.accumulate(sizes))
    for _, pairs in itertools.groupby(zip(numbers, items, strict=True), itemgetter(0)):
        yield [item for _, item in pairs]


def _taken(records: Sequence[Any]) -> Iterator[Read]:
    for record in records:
        if isinstance(record, Exception):
            raise record
        yield record


@process_settings()
def _probed(
    function: Prober, root: str, arguments: Mapping[str, Any], paths: list[str], announce: Announce
) -> list[Any]:
    def outcome(path: str) -> dict[str, Any] | Reject:
        announce(path)
        return probed(function, root, path, arguments)

    return list(map_ahead(outcome, paths, storage.requests_ahead(root)))


@process_settings()
def _prepared(
    kind: str, root: str, options: ConvertOptions, forms: Sequence[Preprocessing], items: list[Item], announce: Announce
) -> list[list[Read | Exception]]:
    source, stored, found = open_source(kind, root, options), Stored.anything(), list[list[Any]]()
    for _, records in encoded_items(source, items, options, storage.requests_ahead(root), announce, if_missing=MISSING):
        found.append([])
        try:
            for row, payload in records:
                features = decode_example(payload)
                case = StoredCase([row], partial(lambda own, _: own, features))
                prepared = [(form, form.arrays(case, stored)) for form in forms]
                del features["image"]
                found[-1].append(Read(row, features.copy, prepared))
        except (RejectedInput, SkippedInput) as error:
            found[-1].append(error)
    return found
