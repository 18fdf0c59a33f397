"""The kind `volumes`: a case for each scan, stored as slabs on a common grid."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from scanshard.fields.schema import Schema
from scanshard.fields.volume import Volume
from scanshard.formats.dicom_codecs import require_decoders
from scanshard.formats.volumes.files import VOLUME_SUFFIX
from scanshard.formats.volumes.grid import Grid
from scanshard.sources.base import COMPANIONS, PACKED, Catalog, Item, Probe, Record, Reject, Starter
from scanshard.sources.dicom_series import describe_choice
from scanshard.sources.items import Items
from scanshard.sources.labelling.labelling import units_in
from scanshard.sources.labelling.suggestions import Suggestion
from scanshard.sources.labelling.table import require_table
from scanshard.sources.masks.wanted import looks_for_masks, wants_masks
from scanshard.sources.volumes.finding import FoundCases, find_cases
from scanshard.sources.volumes.labels import case_items, label_cases, suggest_labels
from scanshard.sources.volumes.slabs import slab_depth, slab_records
from scanshard.support import limits
from scanshard.support.config.options import ConvertOptions
from scanshard.support.config.validation import sides_in
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import counted, log
from scanshard.support.spool import Spool
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files

_PART_BYTES = 2**26  # of the source, which a worker holds at once
_PART_BYTES_OF_A_FILE = 2**27  # more, since a compressed file is unpacked from its start for each part
_BYTES_A_VALUE = 2
_TRIAL_DEPTH = 64  # slices from a file's start: far enough to be past the air, and soon reached


class VolumesSource:
    """NIfTI, NRRD and DICOM scans."""

    starter = Starter(
        [
            PACKED,
            "# classes: liver,tumour=lesion*  # picks and merges structures; `scanshard inspect` lists them",
            "# spacing: 1.5  # in millimetres; by default the median of the training cases",
        ],
        ["model: unet3d  # its patch, depth and normalisation come from the data", "epochs: 10"],
    )

    def __init__(self, root: str, options: ConvertOptions) -> None:
        require_decoders()
        self._root, self._options = root, options

    @staticmethod
    def suggest(root: str, files: Sequence[FileInfo]) -> Suggestion:
        return suggest_labels(root, files)

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        options, listed = self._options, Files.of(files)
        require_table(options)
        if options.encoding == "jpeg":
            raise ScanshardError("JPEG cannot hold a volume. Use --encoding packed.")
        wanted = wants_masks(options)
        found = find_cases(self._root, listed, probe, options, with_masks=looks_for_masks(options))
        labelled = label_cases(found, options, self._root, is_required=bool(wanted and not options.hints))
        items = list(case_items(found.cases, labelled, listed, options))
        modalities = Counter(case.scans[0].header.get("modality", "") for case in found.cases)
        if len(modalities.keys() - {""}) > 1 and not options.hints:
            log.warning(
                "The scans are of several modalities (%s), and one model would learn them all. "
                "To keep one, add a rule such as --where 'Modality=%s'.",
                *(some_of(sorted(filter(None, modalities))), max(filter(None, modalities), key=modalities.__getitem__)),
            )
        only = (next(iter(modalities)) if len(modalities) == 1 else "",) * len(found.channels)
        volume = Volume(channels=found.channels, modalities=found.titles or only)
        facts = {**labelled.labels.facts, "series": found.series}
        if any(case.scans[0].header for case in found.cases):
            facts["source"] = self._root  # a DICOM SEG is written from the source's own headers
        return Catalog(
            items,
            labelled.labels.with_rejects(found.rejects),
            facts=facts,
            schema=Schema(input=volume, target=labelled.labels.target, units=dict(units_in(items))),
            reading={"Cases": _described(found), **describe_choice(options.where, found.series)} | labelled.reading,
            predicts_all=True,
        )

    def settle(self, catalog: Catalog) -> None:
        """Chooses the spacing, which depends on the splits, and cuts each case into parts."""
        assert catalog.schema
        cases, spacing = list(catalog.columns), self._spacing(catalog)
        catalog.schema = catalog.schema.replace(input=catalog.schema.input.model_copy(update={"spacing": spacing}))
        parts, spool = list[Item](), Spool()
        for case in cases:
            source = Grid.of(*case.details["grid"])
            if math.prod((stored := source.upright(spacing)).shape) * case.details["channels"] > limits.MAX_VOXELS:
                reason = "it would have too many voxels at the stored spacing; check its header, or raise --spacing"
                catalog.rejects.append(Reject(case.path, "rejected", reason))
            else:
                parts += self._parts(case, source, stored, spool)
        if not parts:
            raise ScanshardError(f"Every case in {self._root} would have too many voxels. Raise --spacing.")
        catalog.columns = Items.of(parts)
        sides = " x ".join(f"{side:.4g}" for side in reversed(spacing or ())) + " mm" if spacing else "each case's own"
        which = "cases" if all(case.split == "test" for case in cases) else "training cases"
        catalog.reading["Spacing"] = sides + ("" if self._options.spacing else f", the median of the {which}")
        if not self._options.hints:
            log.info("  Spacing %s", catalog.reading["Spacing"])

    def _spacing(self, catalog: Catalog) -> tuple[float, float, float] | None:
        if given := self._options.spacing:
            return None if given == "native" else sides_in(given, "spacing")
        cases = list(catalog.columns)
        training = [case for case in cases if case.split not in ("validation", "test")] or cases
        own = np.sort([Grid.of(*case.details["grid"]).upright().spacing for case in training], axis=0)
        z, y, x = (float(f"{side:.6g}") for side in own[(len(own) - 1) // 2])  # one that some case has, not a mean
        return z, y, x

    def _parts(self, case: Item, source: Grid, stored: Grid, spool: Spool) -> Iterator[Item]:
        """Cuts a large case into several items, so that memory is bounded and each shard holds several cases."""
        channels, length = case.details["channels"], stored.shape[0]
        depth = slab_depth(source, stored, channels)
        read, written = (math.prod(grid.shape) * channels * _BYTES_A_VALUE for grid in (source, stored))
        files, slabs = json.loads(str(case.details[COMPANIONS])), math.ceil(length / depth)
        most = _PART_BYTES_OF_A_FILE if VOLUME_SUFFIX.search(case.path) else _PART_BYTES
        count = min(math.ceil(max(read / most, written / min(most, self._options.shard_mb * 1e6))), slabs)
        for part in range(count):
            own = spool.put(json.dumps(files[len(files) * part // count : len(files) * (part + 1) // count]))
            start, stop = (min(slabs * edge // count * depth, length) for edge in (part, part + 1))
            yield dataclasses.replace(
                case,
                part=str(start) if count > 1 else "",
                weight=(stop - start) * math.prod(stored.shape[1:]) * channels * _BYTES_A_VALUE + 1000,
                records=math.ceil((stop - start) / depth),
                details={
                    **case.details,
                    "grid": stored.as_plain(),
                    "depth": depth,
                    "slices": [start, stop],
                    COMPANIONS: own,
                },
            )

    def trial_of(self, item: Item) -> Item:
        """One slab of the item's case."""
        details = item.details
        source, stored = Grid.of(*json.loads(str(details["scans"][0]))["grid"]), Grid.of(*details["grid"])
        length, depth, (start, stop) = stored.shape[0], details["depth"], details["slices"]
        inwards = min(_TRIAL_DEPTH, length // 2)
        first = (inwards if source.steps[0] @ stored.steps[0] >= 0 else length - 1 - inwards) // depth * depth
        last = min(first + depth, length)
        weight = item.weight * (last - first) // (stop - start)
        return dataclasses.replace(item, weight=weight, records=1, details={**details, "slices": [first, last]})

    def read(self, item: Item) -> Iterator[Record]:
        return slab_records(self._root, item)


def _described(found: FoundCases) -> str:
    series = sum(bool(case.scans[0].header) for case in found.cases)
    counts = {"DICOM stack": series, "NIfTI or NRRD image": len(found.cases) - series}
    text = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    text += f", each with the channels {some_of(found.titles or found.channels, 8)}" * (len(found.channels) > 1)
    return text + "; PET is in SUV" * any(case.scans[0].header.get("unit") == "SUV" for case in found.cases)
