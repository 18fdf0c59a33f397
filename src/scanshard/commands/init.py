"""`init`: writes a first config for the data in a folder."""

import json
import os
import re
from collections.abc import Sequence

from scanshard.cases.kinds import suggestion_for
from scanshard.cases.label_suggestions import Suggestion
from scanshard.cases.recognition import listed, recognised_kind
from scanshard.sources import check_kind, source_class
from scanshard.sources.base import Starter
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.host import process_settings
from scanshard.support.messages import log

_CONFIG = """\
# Run with: scanshard run {file}
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: {name}
output: {output}  # gets cases.csv, dataset/, model/ and predictions/
convert:
  kind: {kind}
  source: {source}
{convert}train:
{train}predict:
{predict}"""
_COMMENTS = {
    "cases": "a case table, whose rows are converted",
    "labels": "a table with a column that names each file, and a column of labels",
    "task": "one of class, multilabel, regression and mask",
    "split_column": "your own splits or folds",
    "encoding": "packed is lossless, and jpeg is lossy and far smaller",
    "split": "one of train, validation, test and all",
    "by": "also gives a result and metrics for each",
}


@process_settings()
def init(
    source: storage.AnyPath,
    config: storage.AnyPath = "scanshard.yaml",
    *,
    overwrite: bool = False,
    kind: str | None = None,
) -> str:
    """Write a commented config for the data in `source`. Returns the kind that it was taken for."""
    source, path = storage.absolute(source), storage.absolute(config)
    storage.require_utf8(source)
    if storage.exists(path) and not overwrite:
        raise ScanshardError(f"{path} exists. Add --overwrite, or name another file with --out.")
    root, files = listing = listed(source)
    kind = kind or recognised_kind(source, listing)

    folder, _, file_name = path.rpartition("/")
    name = re.sub(r"\W+", "-", source.rpartition("/")[2].partition(".")[0]).strip("-") or "scanshard"
    output = f"{folder}/runs/{name}"
    if output.startswith(f"{source}/"):
        output = f"{source}-runs"
    check_kind(kind, ConvertOptions())
    starter, found = getattr(source_class(kind), "starter", Starter()), suggestion_for(kind, root, files)
    convert = [*(_line(name, value, found, folder) for name, value in found.convert.items()), *found.more]
    convert += starter.convert
    convert += [] if found.has_splits else ["validation: 0.2  # held out by patient, donor or group"]
    predict = [_line(name, value, found, folder) for name, value in ({"split": "validation"} | found.predict).items()]
    text = _CONFIG.format(
        file=file_name,
        name=name,
        output=_spelled(output, folder),
        kind=kind,
        source=_spelled(source, folder),
        convert=_indented(convert),
        train=_indented(found.train or starter.train),
        predict=_indented(predict),
    )
    storage.write_text(path, text)
    log.info("%s looks like %s data. Wrote %s.", source, kind, path)
    _show(found, path)
    return kind


def _spelled(path: str, folder: str) -> str:
    """Quoted for YAML, and relative if it is below the config's folder."""
    is_near = not storage.is_remote(path) and f"{path}/".startswith(f"{folder}/")
    return json.dumps(os.path.relpath(path, folder or "/") if is_near else path, ensure_ascii=False)


def _indented(lines: Sequence[str]) -> str:
    return "".join(f"  {line}\n" for line in lines)


def _line(name: str, value: str | None, found: Suggestion, folder: str) -> str:
    comment = _COMMENTS.get(name) or f"of: {' '.join(', '.join(found.columns).split())}"
    if value is None:
        return f"# {name}:  # {comment}"
    if name in ("cases", "labels"):
        value = _spelled(value, folder)
    elif name.endswith("_column"):
        value = json.dumps(value, ensure_ascii=False)
    return f"{name}: {value}  # {comment}"


def _show(found: Suggestion, config: str) -> None:
    """Every guess is stated as one."""
    guesses = {name: value for name, value in found.convert.items() if value}
    if guesses:
        lines = "".join(f"\n  {name}: {value}" for name, value in guesses.items())
        log.info("These are guesses. Check that they are what you mean:%s", lines)
    if "label_column" in found.convert and "label_column" not in guesses:
        log.warning(
            "Cannot tell which column holds the label. Set `label_column` in %s to one of: %s.",
            config,
            some_of(found.columns, 12),
        )
