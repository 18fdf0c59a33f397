"""`init`: recognises the kind of data in a folder, and writes a config for it."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Sequence

from scanshard import storage
from scanshard.console import log
from scanshard.errors import ScanshardError
from scanshard.imaging.dicom_header import looks_like_dicom
from scanshard.imaging.slide_layout import SLIDE_SUFFIX
from scanshard.records.framing import is_record_header
from scanshard.storage import FileInfo
from scanshard.tables import read_table

_FILES_TRIED = 60
_SLIDE_BYTES = 20e6  # a smaller TIFF with no mask beside it is more likely a photo
_TABLE = re.compile(r"\.(csv|tsv|xlsx)$", re.IGNORECASE)
_OPTIONS = {
    "dicom": (
        [],
        ["model: cnn", "size: 128  # side of the model's input", "epochs: 40", "# window: lung,soft-tissue  # for CT"],
    ),
    "rsna": (
        ["# neighbors: 1  # adjacent slices as channels"],
        ["model: cnn", "size: 256", "epochs: 5", "balance: true"],
    ),
    "hubmap": (["tile: 256", "overlap: 32", "downscale: 4  # 1 keeps full resolution"], ["model: unet", "epochs: 25"]),
    "images": ([], ["model: cnn  # or a pretrained backbone, such as efficientnet", "size: 64", "epochs: 30"]),
    "text": (
        ["tokenizer: fit  # remove this to download the multilingual vocabulary"],
        ["model: bilstm-small", "epochs: 3"],
    ),
    "tfrecords": ([], ["epochs: 10"]),
}


def init(source: storage.AnyPath, config: storage.AnyPath = "scanshard.yaml", *, overwrite: bool = False) -> str:
    """Write a commented config for the data in `source`. Returns the kind that it was taken for."""
    source, path = storage.absolute(source), storage.absolute(config)
    if storage.exists(path) and not overwrite:
        raise ScanshardError(f"{path} exists. Add --overwrite, or name another file with --out.")
    single = storage.stat(source)
    root, files = (storage.parent(source), [single]) if single else (source, storage.list_files(source))
    kind = _kind_of(root, [file for file in files if file.size > 0])
    if kind is None:
        raise ScanshardError(f"{source} holds no DICOM, slides, photos, TFRecords or tables of text. Check the path.")

    def spelled(target: str) -> str:
        folder = storage.parent(path)
        is_near = not storage.is_remote(target) and f"{target}/".startswith(f"{folder}/")
        return json.dumps(os.path.relpath(target, folder) if is_near else target, ensure_ascii=False)

    name = re.sub(r"\W+", "-", source.rpartition("/")[2].partition(".")[0]).strip("-") or "scanshard"
    output = storage.join(storage.parent(path), "runs", name)
    if output.startswith(f"{source}/"):
        output = f"{source}-runs"
    convert, train = _OPTIONS[kind]
    tables = [storage.join(root, file.path) for file in files if _TABLE.search(file.path)]
    if kind == "dicom" or (kind == "images" and tables):
        convert = (
            [f"labels: {spelled(tables[0])}", _label_line(tables[0])]
            if tables
            else ["# labels: labels.csv  # a column of file names, and one of labels"]
        )
        if not tables:
            log.warning("%s holds no table of labels. Training needs one: name it under `labels`.", source)
    text = io.StringIO()
    text.write(
        f"# Run with: scanshard run {path.rpartition('/')[2]}\n# Each option is a flag of `scanshard convert`, "
        "`train` or `predict`; see their --help.\n"
    )
    text.write(f"name: {name}\noutput: {spelled(output)}  # gets dataset/, model/ and predictions/\n")
    convert = [
        f"kind: {kind}",
        f"source: {spelled(source)}",
        *convert,
        "validation: 0.2  # held out by patient, donor or group",
    ]
    for section, lines in (
        ("convert", convert),
        ("train", train),
        ("predict", ["split: validation  # or test, for a submission"]),
    ):
        text.write(f"{section}:\n" + "".join(f"  {line}\n" for line in lines))
    storage.write_text(path, text.getvalue())
    log.info("%s looks like %s data. Wrote %s.", source, kind, path)
    return kind


def _label_line(path: str) -> str:
    """A guess, stated as one: a column called label, else the first of two values, else the second."""
    table = read_table(path)
    rows = [cells for _, cells in table.rows()]
    binary = [position for position in range(len(table.columns)) if len({cells[position] for cells in rows}) == 2]
    named = table.find("label", "class", "target")
    chosen = table.columns[named if named is not None else binary[0] if binary else min(1, len(table.columns) - 1)]
    log.info("Taking the column '%s' of %s as the label. Check that it is the one you mean.", chosen, path)
    return f"label_column: {json.dumps(chosen, ensure_ascii=False)}  # of: {' '.join(', '.join(table.columns).split())}"


def _kind_of(root: str, files: Sequence[FileInfo]) -> str | None:
    paths = {file.path for file in files}
    tried = files[:: max(len(files) // _FILES_TRIED, 1)]
    votes = Counter(_kind_of_file(root, file, paths) for file in tried)
    kind = next((kind for kind, _ in votes.most_common() if kind), None)
    if (
        kind == "dicom"
        and any(re.fullmatch(r"(train|test)/\w+/\w+/\w+\.dcm", file.path) for file in tried)
        and paths & {"train.csv", "test.csv"}
    ):
        return "rsna"
    return kind or ("text" if any(map(_TABLE.search, paths)) else None)


def _kind_of_file(root: str, file: FileInfo, paths: set[str]) -> str | None:
    head = storage.read_bytes(storage.join(root, file.path), 0, 132)
    if looks_like_dicom(head):
        return "dicom"
    if is_record_header(head) or ".tfrec" in file.path:
        return "tfrecords"
    if SLIDE_SUFFIX.search(file.path):
        has_mask = paths & {"train.csv", *(SLIDE_SUFFIX.sub(ending, file.path) for ending in (".json", ".geojson"))}
        return "hubmap" if has_mask or file.size > _SLIDE_BYTES or file.path.endswith(".svs") else "images"
    return "images" if head.startswith((b"\xff\xd8", b"\x89PNG")) else None
