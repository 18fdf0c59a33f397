"""`init`: writes a first config for the data in a folder."""

import json
import os
import re
from collections.abc import Sequence

from scanshard import storage
from scanshard.sources.recognition import recognise
from scanshard.support.console import log
from scanshard.support.errors import ScanshardError
from scanshard.tables import TABLE_NAME, read_table

_CONFIG = """\
# Run with: scanshard run {file}
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: {name}
output: {output}  # gets dataset/, model/ and predictions/
convert:
  kind: {kind}
  source: {source}
{convert}  validation: 0.2  # held out by patient, donor or group
train:
{train}predict:
  split: validation  # or test, for a submission
"""
_CONVERT = {
    "dicom": ["# labels: labels.csv  # a column of file names, and one of labels"],
    "rsna": ["# neighbors: 1  # adjacent slices as channels"],
    "hubmap": ["tile: 256", "overlap: 32", "downscale: 4  # 1 keeps full resolution"],
    "text": ["tokenizer: fit  # remove this to download the multilingual vocabulary"],
}
_TRAIN = {
    "dicom": ["model: cnn", "size: 128  # side of the input", "epochs: 40", "# window: lung,soft-tissue  # for CT"],
    "rsna": ["model: cnn", "size: 256", "epochs: 5", "balance: true"],
    "hubmap": ["model: unet", "epochs: 25"],
    "images": ["model: cnn  # or a pretrained backbone, such as efficientnet", "size: 64", "epochs: 30"],
    "text": ["model: bilstm-small", "epochs: 3"],
    "tfrecords": ["epochs: 10"],
}


def init(source: storage.AnyPath, config: storage.AnyPath = "scanshard.yaml", *, overwrite: bool = False) -> str:
    """Write a commented config for the data in `source`. Returns the kind that it was taken for."""
    source, path = storage.absolute(source), storage.absolute(config)
    if storage.exists(path) and not overwrite:
        raise ScanshardError(f"{path} exists. Add --overwrite, or name another file with --out.")
    single = storage.stat(source)
    root, files = (storage.parent(source), [single]) if single else (source, storage.list_files(source))
    kind = recognise(root, files)
    if kind is None:
        raise ScanshardError(f"{source} holds no DICOM, slides, photos, TFRecords or tables of text. Check the path.")

    folder, _, file_name = path.rpartition("/")
    name = re.sub(r"\W+", "-", source.rpartition("/")[2].partition(".")[0]).strip("-") or "scanshard"
    output = f"{folder}/runs/{name}"
    if output.startswith(f"{source}/"):
        output = f"{source}-runs"
    convert = _CONVERT.get(kind, [])
    table = next((storage.join(root, file.path) for file in files if TABLE_NAME.search(file.path)), None)
    if table and kind in ("dicom", "images"):
        convert = [f"labels: {_spelled(table, folder)}", _label_line(table)]
    elif kind == "dicom":
        log.warning("%s holds no table of labels. Training needs one: name it under `labels`.", source)
    text = _CONFIG.format(
        file=file_name,
        name=name,
        output=_spelled(output, folder),
        kind=kind,
        source=_spelled(source, folder),
        convert=_indented(convert),
        train=_indented(_TRAIN[kind]),
    )
    storage.write_text(path, text)
    log.info("%s looks like %s data. Wrote %s.", source, kind, path)
    return kind


def _spelled(path: str, folder: str) -> str:
    """Quoted for YAML, and relative if it is below the config's folder."""
    is_near = not storage.is_remote(path) and f"{path}/".startswith(f"{folder}/")
    return json.dumps(os.path.relpath(path, folder or "/") if is_near else path, ensure_ascii=False)


def _indented(lines: Sequence[str]) -> str:
    return "".join(f"  {line}\n" for line in lines)


def _label_line(path: str) -> str:
    """A guess, stated as one: a column called label, else the first of two values, else the second."""
    table = read_table(path)
    rows = [cells for _, cells in table.rows()]
    binary = [position for position in range(len(table.columns)) if len({cells[position] for cells in rows}) == 2]
    named = table.find("label", "class", "target")
    chosen = table.columns[named if named is not None else binary[0] if binary else min(1, len(table.columns) - 1)]
    log.info("Taking the column '%s' of %s as the label. Check that it is the one you mean.", chosen, path)
    return f"label_column: {json.dumps(chosen, ensure_ascii=False)}  # of: {' '.join(', '.join(table.columns).split())}"
