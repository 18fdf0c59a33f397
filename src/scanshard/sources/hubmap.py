"""Whole slides with their masks: the HuBMAP kidney folder as downloaded, or any folder of slides."""

import dataclasses
import io
import json
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from scanshard.fields.image import Image
from scanshard.fields.mask import SLIDES, Mask
from scanshard.fields.schema import AnyTarget, Schema
from scanshard.formats.runs import Runs
from scanshard.formats.slides.jpegs import tiles_with_jpegs
from scanshard.formats.slides.tiff_layout import SLIDE_SUFFIX
from scanshard.formats.slides.tiff_reader import Pixels, Slide
from scanshard.formats.slides.tiling import TileGrid, has_tissue
from scanshard.sources import hubmap_annotations as annotations
from scanshard.sources.base import Catalog, Item, Probe, Record, Reject, Starter, image_record
from scanshard.sources.hubmap_annotations import slide_id
from scanshard.sources.rows import Cases, Header, Probed
from scanshard.sources.slide_files import block_shape, read_layout
from scanshard.sources.slides.probing import OUTLINES_SUFFIX
from scanshard.sources.slides.slides import ANATOMY
from scanshard.support import storage
from scanshard.support.columns import ByPath
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import log
from scanshard.support.spool import Spool, unspooled
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files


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
        self.unreadable: list[str] = []  # test slides that a submission must list nonetheless

    def probe(self, files: Files, probe: Probe) -> Probed:
        layouts, rejects = probe(read_layout, files)
        if guessed := [path for path, layout in layouts.items() if layout["colour_is_guessed"]]:
            log.warning(
                "Three grey pages are taken as red, green and blue in %s. If they are focal planes, export one.",
                some_of(guessed),
            )
        for path, layout in layouts.items():
            layout |= {"id": slide_id(path), "copies": [pseudonym("slide", slide_id(path)), layout["origin"]]}
        return Probed(ByPath[Header].of(layouts.items()), rejects)

    def catalog(self, cases: Cases, target: AnyTarget, files: Files, probe: Probe) -> Catalog:
        root, units = self._root, {"slide": "slide", "patient": "patient"}
        catalog = Catalog(schema=Schema(input=Image(flips="any", tiled=True), target=Mask(), units=units))
        sizes = {
            mask.source: (case.header["height"], case.header["width"])
            for case in cases.values
            for mask in case.masks or ()
            if not (mask.is_runs or OUTLINES_SUFFIX.search(mask.source))
        }
        drawn = annotations.masks_from_images(root, sizes, files, probe)
        slides, classes, spool = dict[str, dict[str, Any]](), dict[str, set[str]](), Spool()
        for path, case in cases:
            size, parts = (case.header["height"], case.header["width"]), []
            for own in case.masks or ():
                if own.is_runs:
                    parts.append(case.runs(own, math.prod(size)))
                elif own.source in drawn:
                    parts.append(drawn[own.source])
                else:
                    runs, classes[own.source.rpartition("/")[2]] = annotations.mask_from_outlines(
                        storage.join(root, own.source), *size
                    )
                    parts.append(runs)
            mask, region = None if case.masks is None else Runs.union([Runs.parse(""), *parts]), None
            rle = None if mask is None else spool.put(mask.text())
            slides[case.cells["id"]] = {"path": path, "height": size[0], "width": size[1], "rle": rle}
            try:
                if self._options.region:
                    anatomy = files.path_like(SLIDE_SUFFIX.sub("", path) + ANATOMY)
                    region = annotations.region_from_outlines(
                        anatomy and storage.join(root, anatomy), self._options.region, *size
                    )
            except RejectedInput as error:
                catalog.rejects.append(Reject.of(path, error))
                continue
            # A tile's own label is known only once it is read, so every slide with a mask is of one stratum.
            whole = case.but(label=None if mask is None else 0).item(path)
            blocks = list(self._blocks(files.named(path), whole, case.header, mask, region, spool))
            catalog.items += blocks
            catalog.rejects += [] if blocks else [Reject(path, "skipped", "it has no tile of the kind asked for")]
        annotations.warn_of_classes(classes)
        header, wanted = ["id", "predicted"], list[str]()
        if sample := files.path_like("sample_submission.csv"):
            header, wanted = annotations.read_sample_submission(storage.join(root, sample))
        tested = [case.cells["id"] for case in cases.values if case.masks is None or case.split == "test"]
        test_slides = list(dict.fromkeys([*wanted, *tested, *self.unreadable]))
        catalog.facts |= {"submission_header": header, "test_slides": test_slides, "tiles": self._options.tiles}
        catalog.attachments[SLIDES] = _as_json(slides)
        return catalog

    def _blocks(
        self, file: FileInfo, whole: Item, layout: Header, mask: Runs | None, region: Runs | None, spool: Spool
    ) -> Iterator[Item]:
        """Cuts the slide into blocks of tiles, so that it spreads over many workers and many shards."""
        grid, height = self._grid, layout["height"]
        rows, columns = grid.count(height), grid.count(layout["width"])
        factor, segment = max(each for each in layout["segments"] if grid.downscale % each[0] == 0)
        down, across = block_shape(file.path, grid, segment, factor / grid.downscale, columns, self._options.shard_mb)
        step = grid.stride * grid.downscale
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
                details = {**whole.details, "block": block, "version": file[1:], "origin": layout["origin"]}
                details |= {name: spool.put(crop) for name, crop in crops.items()}
                yield dataclasses.replace(whole, part=f"{column},{row}", weight=tiles, records=tiles, details=details)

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
            place: dict[str, Any] = {"slide": details["id"], "x": column * step, "y": row * step}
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
