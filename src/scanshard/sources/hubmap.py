"""Whole slides with their masks: the HuBMAP kidney folder as downloaded, or any folder of slides."""

import io
import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from scanshard.fields.image import Image
from scanshard.fields.mask import SLIDES, Mask
from scanshard.fields.schema import Schema
from scanshard.formats.runs import Runs
from scanshard.formats.slides.jpegs import tiles_with_jpegs
from scanshard.formats.slides.tiff_layout import SLIDE_SUFFIX
from scanshard.formats.slides.tiff_reader import Pixels, Slide
from scanshard.formats.slides.tiling import TileGrid, has_tissue
from scanshard.sources import hubmap_annotations as annotations
from scanshard.sources.base import Catalog, Item, Probe, Record, Reject, Starter, image_record
from scanshard.sources.hubmap_annotations import slide_id
from scanshard.sources.labelling.suggestions import Suggestion
from scanshard.sources.slide_files import are_lossy, block_shape, find_slides
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, ScanshardError, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log
from scanshard.support.spool import Spool, unspooled
from scanshard.support.storage import FileInfo


@lru_cache(maxsize=32)
def _open_slide(path: str, version: tuple[int, ...]) -> Slide:
    return Slide(path)


class HubmapSource:
    """A record for each tile of each slide."""

    starter = Starter(
        ["tile: 256", "overlap: 32", "downscale: 4  # 1 keeps full resolution"], ["model: unet", "epochs: 25"]
    )

    def __init__(self, root: str, options: ConvertOptions) -> None:
        self._root, self._options = root, options
        self._grid = TileGrid(options.tile, options.overlap, options.downscale)

    @staticmethod
    def suggest(root: str, files: Sequence[FileInfo]) -> Suggestion:
        return Suggestion({"encoding": "jpeg" if are_lossy(root, files) else "packed"})

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        by_path = {file.path: file for file in files}
        found = find_slides(self._root, by_path, probe)
        catalog = Catalog(rejects=list(found.rejects), reading={"Groups": "donors, or else slides"} | found.reading)
        units = {"slide": "slide", "patient": "group"}
        catalog.schema = Schema(input=Image(flips="any", tiled=True), target=Mask(), units=units)

        def side_file(*names: str) -> str | None:
            return next((storage.join(self._root, name) for name in names if name in by_path), None)

        table = self._options.labels or side_file("train.csv")
        masks = annotations.read_masks(table) if table else {}
        information = side_file(*(path for path in by_path if "dataset_information" in path and path.endswith(".csv")))
        donors = annotations.read_donors(information) if information else {}
        slides: dict[str, dict[str, Any]] = {}
        classes: dict[str, set[str]] = {}
        spool = Spool()
        for path, layout in found.layouts.items():
            id, stem, size = slide_id(path), SLIDE_SUFFIX.sub("", path), (layout["height"], layout["width"])
            if id in slides:
                raise ScanshardError(f"{slides[id]['path']} and {path} are both slide '{id}'. Rename one.")
            mask, outlines = found.masks.get(path), side_file(f"{stem}.json", f"{stem}.geojson")
            if not path.startswith("test/"):
                mask = annotations.fitting(masks[id], id, size, table) if id in masks else mask
                if mask is None and outlines:
                    mask, classes[outlines.rpartition("/")[2]] = annotations.mask_from_outlines(outlines, *size)
            slides[id] = {
                "path": path,
                "height": size[0],
                "width": size[1],
                "rle": None if mask is None else spool.put(mask.text()),
            }
            region = None
            try:
                if self._options.region:
                    anatomy = side_file(f"{stem}-anatomical-structure.json")
                    region = annotations.region_from_outlines(anatomy, self._options.region, *size)
            except RejectedInput as error:
                catalog.rejects.append(Reject.of(path, error))
                continue
            # A test slide must be predicted whoever its donor is, so it is a group of its own.
            is_test = _is_test(slides[id])
            group = pseudonym("patient", donors[id]) if id in donors and not is_test else pseudonym("slide", id)
            blocks = list(self._blocks(by_path[path], group, layout, mask, region, spool))
            catalog.items += blocks
            catalog.rejects += [] if blocks else [Reject(path, "skipped", "it has no tile of the kind asked for")]

        present = slides.keys() | {slide_id(reject.path) for reject in catalog.rejects if reject.status == "rejected"}
        catalog.rejects += [
            Reject(f"train/{id}.tiff", "rejected", "the file is missing; download it again")
            for id in masks.keys() - present
        ]
        _warn(slides, donors)
        annotations.warn_of_classes(classes)
        header, wanted = ["id", "predicted"], list[str]()
        if sample := side_file("sample_submission.csv"):
            header, wanted = annotations.read_sample_submission(sample)
        unreadable = sorted(present - slides.keys() - masks.keys())
        test = [*wanted, *(id for id, slide in slides.items() if _is_test(slide)), *unreadable]
        catalog.facts |= {
            "submission_header": header,
            "test_slides": list(dict.fromkeys(test)),
            "tiles": self._options.tiles,
        }
        catalog.attachments[SLIDES] = _as_json(slides)
        return catalog

    def _blocks(
        self, file: FileInfo, group: str, layout: dict[str, Any], mask: Runs | None, region: Runs | None, spool: Spool
    ) -> Iterator[Item]:
        """Cuts the slide into blocks of tiles, so that it spreads over many workers and many shards."""
        grid, height = self._grid, layout["height"]
        rows, columns = grid.count(height), grid.count(layout["width"])
        factor, segment = max(each for each in layout["segments"] if grid.downscale % each[0] == 0)
        down, across = block_shape(file.path, grid, segment, factor / grid.downscale, columns, self._options.shard_mb)
        step = grid.stride * grid.downscale
        is_test = mask is None or file.path.startswith("test/")
        for row in range(0, rows, down):
            for column in range(0, columns, across):
                block = [column, row, min(across, columns - column), min(down, rows - row)]
                box = column * step, row * step, *(grid.extent(count) * grid.downscale for count in block[2:])
                crops = {
                    name: runs.crop(height, *box).text()
                    for name, runs in (("mask", mask), ("region", region))
                    if runs is not None
                }
                if crops.get("region") == "" or (self._options.tiles == "positive" and crops.get("mask") == ""):
                    continue
                tiles = block[2] * block[3]
                details = {"block": block, "version": file[1:], "origin": layout["origin"]}
                details |= {name: spool.put(crop) for name, crop in crops.items()}
                split = "test" if is_test else None
                yield Item(file.path, group, None, split, f"{column},{row}", tiles, tiles, details=details)

    def read(self, item: Item) -> Iterator[Record]:
        grid, details = self._grid, item.details
        slide = _open_slide(storage.join(self._root, item.path), tuple(details["version"]))
        first_column, first_row, _, rows = details["block"]
        masks = {name: Runs.parse(str(details[name])) for name in ("mask", "region") if name in details}
        step, side = grid.stride * grid.downscale, grid.tile * grid.downscale
        for column, row, pixels, jpeg in self._tiles(slide, details["block"]):
            box = (column - first_column) * step, (row - first_row) * step, side, side
            crops = {name: runs.crop(grid.extent(rows) * grid.downscale, *box) for name, runs in masks.items()}
            if "region" in crops and not len(crops["region"]):
                continue
            mask = crops["mask"].mask(side, side, grid.downscale) if "mask" in crops else None
            features, columns = Mask.encode(mask)
            mask_pixels = columns["mask_pixels"]
            if not self._is_wanted(pixels, bool(len(crops.get("mask", ()))), mask_pixels):
                continue
            place: dict[str, Any] = {"slide": slide_id(item.path), "x": column * step, "y": row * step}
            place |= {"downscale": grid.downscale, "slide_width": slide.width, "slide_height": slide.height}
            record = image_record("{slide}/{x}_{y}".format_map(place), pixels)
            record.features |= place | features
            record.columns |= place | columns | {"origin": details["origin"]}
            record.original = jpeg
            record.label = None if mask is None else int(bool(mask_pixels))
            yield record

    def _tiles(self, slide: Slide, block: Sequence[int]) -> Iterator[tuple[int, int, Pixels, bytes | None]]:
        if self._options.encoding == "jpeg":
            return tiles_with_jpegs(self._grid, slide, *block)
        return ((*tile, None) for tile in self._grid.tiles(slide, *block))

    def _is_wanted(self, pixels: Pixels, touches_mask: bool, mask_pixels: int | None) -> bool:
        wanted = self._options.tiles
        if wanted == "all":
            return True
        if wanted == "tissue" or mask_pixels is None:  # a slide without a mask has no positives or negatives
            return touches_mask or has_tissue(pixels)
        return bool(mask_pixels) if wanted == "positive" else not mask_pixels and (touches_mask or has_tissue(pixels))


def _as_json(slides: dict[str, dict[str, Any]]) -> bytes:
    """Serialises the slides piece by piece, so that their masks are in memory only once."""
    content = io.BytesIO()
    content.writelines(piece.encode() for piece in json.JSONEncoder(default=unspooled).iterencode(slides))
    return content.getvalue()


def _is_test(slide: dict[str, Any]) -> bool:
    return slide["rle"] is None or slide["path"].startswith("test/")


def _warn(slides: dict[str, dict[str, Any]], donors: dict[str, str]) -> None:
    labelled = [id for id, slide in slides.items() if not _is_test(slide)]
    bare = [id for id, slide in slides.items() if slide["rle"] is None and not slide["path"].startswith("test/")]
    if labelled and bare:
        log.warning("%s had no mask, and went to the test split: %s.", counted(len(bare), "slide"), some_of(bare))
    if donors and (unknown := [id for id in labelled if id not in donors]):
        log.warning("The information table has no donor for %s, so each is its own group.", some_of(unknown))
    trained = {donors[id] for id in labelled if id in donors}
    if shared := [id for id in slides if id not in labelled and donors.get(id) in trained]:
        log.warning(
            "Test slides that share a donor with a labelled one, which flatters their scores: %s.", some_of(shared)
        )
