"""Reads NIfTI and NRRD, and writes NIfTI.

nibabel and pynrrd parse the headers. The voxels are streamed here, so that reading part of a volume takes little
memory.
"""

import bz2
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

import numpy as np
from isal import igzip
from numpy.typing import NDArray

from scanshard.formats.volumes.grid import Box, Grid, spelled_sides
from scanshard.support import limits, storage
from scanshard.support.errors import MissingFileError, RejectedInput, SkippedInput, rejecting
from scanshard.support.storage.local import explained

VOLUME_SUFFIX = re.compile(r"\.(nii(\.gz)?|nrrd)$", re.IGNORECASE)

_GZIP = b"\x1f\x8b"
_BLOCK_BYTES = 2**22
_CACHED_BYTES = 2**19  # that are still in the cache when they are copied
_FROM_RAS = np.diag([-1.0, -1, 1, 1])  # NIfTI counts towards the right and the front
_REVERSED = [2, 1, 0, 3]  # both formats list the fastest axis first
_MILLIMETRES = {"meter": 1e3, "m": 1e3, "cm": 10.0, "micron": 1e-3, "um": 1e-3, "microns": 1e-3}
_SPACE_BITS, _NIFTI_UNITS = 0b111, {0: 1.0, 1: 1e3, 2: 1.0, 3: 1e-3}  # in millimetres; 0 says none
_FORMS = (  # the fields of a NIfTI header that place its voxels
    *("qform_code", "sform_code", "xyzt_units", "pixdim", "quatern_b", "quatern_c", "quatern_d"),
    *("qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z"),
)
_SAME_SIZE = 0.02  # as a share of a voxel's side
_NRRD_SPACES = {"lps": (1, 1, 1), "ras": (-1, -1, 1), "las": (1, -1, 1)}


@dataclass(frozen=True)
class VolumeFile:
    """What the header of a NIfTI or NRRD file says."""

    path: str
    grid: Grid
    channels: int
    dtype: np.dtype[Any]
    start: int  # of the voxels, or of the compressed stream
    compression: str = ""
    skip: int = 0  # bytes of that stream before the voxels
    interleaved: bool = False  # whether a voxel's channels lie together
    rescale: tuple[float, float] = (1, 0)
    is_placed: bool = True  # whether the header says which way the patient lies
    qform_conflicts: bool = False  # whether NIfTI's two geometries are each other's mirror
    forms: Sequence[float] = ()  # NIfTI's qform and sform, with their codes, as they are written
    names: Mapping[tuple[int, int], str] = field(default_factory=dict)  # of 3D Slicer's segments, by layer and value

    def read(self, box: Box) -> NDArray[Any]:
        """Returns the box of each channel, with the channels first."""
        found = np.empty((self.channels, *(each.stop - each.start for each in box)), self.dtype.newbyteorder("="))
        for channels, first, block in self.blocks(box[0]):
            at = first - box[0].start
            found[channels, at : at + block.shape[1]] = block[(slice(None), slice(None), *box[1:])]
        return self.rescaled(found)

    def rescaled(self, stored: NDArray[Any]) -> NDArray[Any]:
        slope, intercept = self.rescale
        return stored if (slope, intercept) == (1, 0) else stored * np.float32(slope) + np.float32(intercept)

    def blocks(self, slices: slice) -> Iterator[tuple[slice, int, NDArray[Any]]]:
        """Yields stored values a few slices at a time, after their channels and the number of their first slice."""
        together = self.channels if self.interleaved else 1
        depth, *plane = self.grid.shape
        size = math.prod(plane) * together * self.dtype.itemsize
        step, position = max(_CACHED_BYTES // size, 1), -self.skip
        with _opened(self.path) as file, rejecting("its voxels cannot be read"):
            file.seek(self.start)
            stream = _unpacking(file, self.compression)
            for channel in range(0, self.channels, together):
                _pass_over(stream, (channel * depth + slices.start) * size - position, bool(self.compression))
                for first in range(slices.start, slices.stop, step):
                    wanted = min(step, slices.stop - first) * size
                    if len(content := stream.read(wanted)) < wanted:
                        raise EOFError("the file is cut short")
                    block = np.frombuffer(content, self.dtype).reshape(-1, *plane, together)
                    yield slice(channel, channel + together), first, np.moveaxis(block, 3, 0)
                position = (channel * depth + slices.stop) * size
            if slices.stop == depth:
                stream.read(1)  # a stream's checksum is tested at its end


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    try:
        read_ahead = _BLOCK_BYTES if storage.is_remote(path) else 2**16
        with explained("read", path), storage.open_read(path, read_ahead) as file:
            yield file
    except MissingFileError as error:
        raise RejectedInput("the file is missing; restore it") from error


def _unpacking(file: BinaryIO, compression: str) -> BinaryIO:
    if compression.startswith("gz"):
        return cast(BinaryIO, igzip.IGzipFile(fileobj=file, mode="rb"))
    return cast(BinaryIO, bz2.BZ2File(file)) if compression else file


def _pass_over(stream: BinaryIO, count: int, is_compressed: bool) -> None:
    if not is_compressed:
        stream.seek(count, io.SEEK_CUR)
    while is_compressed and count > 0 and (passed := len(stream.read(min(count, 2**18)))):
        count -= passed


def open_volume(path: str) -> VolumeFile:
    """Reads the header alone."""
    with _opened(path) as file, rejecting("its header cannot be read"):
        magic = file.read(4)
        file.seek(0)
        found = _nrrd(path, file) if magic == b"NRRD" else _nifti(path, file, "gzip" if magic.startswith(_GZIP) else "")
    if found.dtype.kind not in "iuf":
        raise RejectedInput("its voxels are colours or complex numbers; save it with one number for each voxel")
    if not np.isfinite(found.grid.affine).all() or found.grid.voxel_ml <= 0:
        raise RejectedInput("its header gives its voxels no size; correct its spacing")
    if not 0 < math.prod(found.grid.shape) * found.channels <= limits.MAX_VOXELS:
        raise RejectedInput(f"its size is outside the limit of {limits.MAX_VOXELS:,} voxels; check the file")
    return found


def _nifti(path: str, file: BinaryIO, compression: str) -> VolumeFile:
    import nibabel

    head = _unpacking(file, compression).read(540)
    form = nibabel.Nifti2Header if head[4:7] == b"n+2" else nibabel.Nifti1Header if head[344:347] == b"n+1" else None
    if form is None:
        raise RejectedInput("its content is neither NIfTI nor NRRD; export or download it again")
    header = form(head[: form.sizeof_hdr], check=False)
    if (code := int(header["datatype"])) not in nibabel.nifti1.data_type_codes.value_set():
        raise RejectedInput(f"its header gives its voxels an unknown type (code {code}); export it again")
    if (code := int(header["xyzt_units"]) & _SPACE_BITS) not in _NIFTI_UNITS:
        raise RejectedInput(f"its header gives its spacing an unknown unit (code {code}); save it in millimetres")
    shape = header.get_data_shape()
    if len(shape) < 3:
        raise SkippedInput("a single slice, not a volume")
    header["pixdim"][0] = header["pixdim"][0] or 1  # the standard takes 0 for 1
    affine = _affine_of(header)
    affine[:3] *= _NIFTI_UNITS[code]
    slope, intercept = header.get_slope_inter()
    codes = header["sform_code"], header["qform_code"]
    offset = max(int(header.get_data_offset()), form.single_vox_offset)
    return VolumeFile(
        path,
        Grid.of(shape[2::-1], (_FROM_RAS @ affine)[:, _REVERSED]),
        math.prod(shape[3:]),
        header.get_data_dtype(),
        0,
        compression,
        offset,
        rescale=(slope or 1, intercept or 0),
        is_placed=any(codes),
        qform_conflicts=all(codes) and bool(np.linalg.det(affine) * header["pixdim"][0] < 0),
        forms=np.hstack([header[name] for name in _FORMS]).tolist(),
    )


def _affine_of(header: Any) -> NDArray[np.float64]:
    """The sform and `pixdim` both give the voxels' size. Where they differ, one that says 1 was never filled in."""
    affine, stated = header.get_best_affine(), np.abs(header["pixdim"][1:4])
    if not header["sform_code"] or not np.linalg.det(affine) or not (stated > 0).all():
        return affine
    # Between slices that are tilted, `pixdim` may be measured along the stack or straight across.
    along, across = np.linalg.norm(affine[:3, :3], axis=0), 1 / np.linalg.norm(np.linalg.inv(affine[:3, :3]), axis=1)
    if (stated == 1).all() or np.allclose(stated, stated.clip(across, np.maximum(along, across)), _SAME_SIZE):
        return affine
    if not np.allclose(along, 1, 1e-3):
        raise RejectedInput(
            f"its sform gives voxels of {spelled_sides(along[::-1])}, and its pixdim {spelled_sides(stated[::-1])}; "
            "correct the one that is wrong"
        )
    return header.get_qform() if header["qform_code"] else affine * [*stated, 1]


def sform_in(forms: Sequence[float]) -> Sequence[float]:
    """The rows of the sform among a file's `forms`, if it has one."""
    return forms[-12:] if forms and forms[_FORMS.index("sform_code")] else ()


def _nrrd(path: str, file: BinaryIO) -> VolumeFile:
    import nrrd

    # Given bytes, pynrrd would drop every letter that is not ASCII from the segments' names.
    header = nrrd.read_header(iter(lambda: file.readline(2**20).decode(errors="backslashreplace"), ""))
    encoding, sizes = header["encoding"].lower(), header["sizes"].tolist()
    is_elsewhere = any(header.get(key) for key in ("data file", "datafile", "line skip", "byte skip"))
    if is_elsewhere or encoding not in ("raw", "gz", "gzip", "bz2", "bzip2"):
        raise RejectedInput("its voxels are text, or do not follow its header; save it as a raw or gzip NRRD")
    if len(sizes) < 3:
        raise SkippedInput("a single slice, not a volume")
    steps = header.get("space directions")
    if steps is None:
        steps = np.diag(np.nan_to_num(header.get("spacings", [1.0] * len(sizes)), nan=1))[:, :3]
        steps[3:] = np.nan
    spatial = np.flatnonzero(np.isfinite(steps).all(axis=1)).tolist()
    if spatial not in ([0, 1, 2], [1, 2, 3]) or len(sizes) > 4:
        raise RejectedInput("its axes are not three of space and one of channels; save it as NIfTI")
    space = header.get("space", "").lower()
    signs = _NRRD_SPACES.get("".join(word[0] for word in space.split("-")[:3]) if "-" in space else space[:3])
    scale = np.multiply(signs or 1, _MILLIMETRES.get(header.get("space units", ["mm"])[0], 1))
    origin = header.get("space origin", np.zeros(3))
    segments = [match[0].removesuffix("Name") for key in header if (match := re.fullmatch(r"Segment\d+_Name", key))]
    return VolumeFile(
        path,
        Grid.from_steps([sizes[axis] for axis in reversed(spatial)], steps[spatial[::-1]] * scale, origin * scale),
        math.prod(size for axis, size in enumerate(sizes) if axis not in spatial),
        nrrd.reader._determine_datatype(header),
        file.tell(),
        "" if encoding == "raw" else encoding,
        interleaved=spatial[0] == 1,
        is_placed=signs is not None,
        names={
            (int(header.get(f"{own}Layer", at)), int(header.get(f"{own}LabelValue", 1))): header[f"{own}Name"]
            for at, own in enumerate(segments)
        },
    )


def as_nifti(values: NDArray[Any], grid: Grid, forms: Sequence[float] | None = None) -> bytes:
    """The content of a `.nii.gz`. `values` may have channels as a fourth axis.

    Viewers differ in which form they trust, so only a copy of an image's own `forms` overlays it in all of them.
    """
    import nibabel

    affine = _FROM_RAS @ grid.affine[:, _REVERSED]
    values = values[..., 0] if values.shape[3:] == (1,) else values
    image = nibabel.Nifti1Image(values.transpose(_REVERSED[: values.ndim]), affine, dtype=values.dtype)
    image.header.set_xyzt_units("mm")
    image.set_sform(affine, "scanner")
    directions = grid.steps / grid.spacing[:, None]
    if np.allclose(directions @ directions.T, np.eye(3), atol=1e-3):  # a quaternion cannot hold a gantry's tilt
        image.set_qform(affine, "scanner")
    if forms:
        image, numbers = nibabel.Nifti1Image(image.dataobj, None, image.header), iter(forms)
        for name in _FORMS:
            own = image.header[name]
            own[...] = np.reshape([next(numbers) for _ in range(own.size)], own.shape)
    return igzip.compress(image.to_bytes(), 1, mtime=0)
