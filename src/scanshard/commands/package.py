"""`package`: from a trained model to a folder that predicts without TensorFlow."""

import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np

from scanshard.fields.tokens import TOKENIZER
from scanshard.models.running import Arrays, Forward, stacked
from scanshard.prediction.ensemble import Member, name_of, open_ensemble, pooled_unit
from scanshard.prediction.package import (
    FORMAT_VERSION,
    GRAPH,
    GRAPH_WEIGHTS,
    MODEL_CARD,
    PackageCard,
    files_of,
    is_package,
    read_package,
    require_files,
)
from scanshard.results.reports.model_card import model_card, scores_in
from scanshard.support import storage
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.host import process_settings
from scanshard.support.messages import byte_size, log
from scanshard.support.quiet import quietly
from scanshard.support.storage.documents import write_document
from scanshard.support.storage.previous import PREVIOUS, make_room, move_files
from scanshard.tasks.base import LOGITS
from scanshard.training import devices
from scanshard.training.card import CARD, PACKAGE

_TOLERANCE = 1e-3  # of an output, or of its size where that is over 1
_UNFINISHED = ".unfinished"  # marks the folder as ours until `package.json` does


@process_settings()
def package(
    model_dir: storage.AnyPath | Sequence[storage.AnyPath],
    out: storage.AnyPath,
    *,
    predictions: storage.AnyPath | None = None,
    import_module: str | None = None,
) -> PackageCard:
    """Write a model, or the folds of an ensemble, as ONNX with all that prediction needs and a model card.

    The card also shows the scores in the folder `predictions`, which by default is the one beside the model. Returns
    the content of `package.json`.

        scanshard.package("model", "package")
        scanshard.predict("package", "new-scans", "answers")
    """
    members, out = open_ensemble(model_dir), storage.absolute(out)
    for member in members:
        if member.packaged:
            raise ScanshardError(f"{storage.parent(member.folder)} is a package already. Name the model's own folder.")
        member.require_intact()
    pooled_unit(members)
    earlier, scores = _earlier_package(out), scores_in(members, predictions)
    with tempfile.TemporaryDirectory() as scratch:
        if not (card := _unchanged(out, earlier, members)):
            card = _build(
                members, scratch, DeviceOptions(accelerator="cpu", backend="tensorflow", import_module=import_module)
            )
            _publish(scratch, out, card, earlier)
    model_card(open_ensemble(out), card, scores).write(storage.join(out, MODEL_CARD))
    if any(member.card.dataset_options.get("tokenizer") == "fit" for member in members):
        log.info("Its %s has the words that recur in the training texts. Read it before you hand it on.", TOKENIZER)
    size = sum(storage.total_bytes(storage.join(out, name)) for name in card.models)
    summary = (
        f"{out} holds {card.name} in {byte_size(size)}. Its outputs are the model's within "
        f"{max(card.largest_difference, 1e-7):.0e}, and {MODEL_CARD} describes it."
    )
    log.info("%s", summary)
    return card.displayed_as(summary, lambda: storage.read_bytes(storage.join(out, MODEL_CARD)).decode())


def _earlier_package(out: str) -> PackageCard | None:
    """Refuses a folder that holds anything else."""
    if is_package(out):
        return read_package(out)
    if storage.holds_anything(out) and not storage.exists(storage.join(out, _UNFINISHED)):
        found = [file.path for file in storage.list_files(out)] or [posixpath.basename(out)]
        raise ScanshardError(f"{out} holds other files ({some_of(found, 3)}). Give the package a folder of its own.")
    return None


def _unchanged(out: str, earlier: PackageCard | None, members: Sequence[Member]) -> PackageCard | None:
    """The earlier package, if it is whole and is of these models."""
    if not earlier or earlier.name != name_of(members):
        return None
    try:
        for name, checksums in earlier.models.items():
            require_files(storage.join(out, name), checksums)
    except ScanshardError:
        return None
    return earlier


def _build(members: Sequence[Member], scratch: str, options: DeviceOptions) -> PackageCard:
    backend = devices.start(options)
    with quietly():
        from scanshard.prediction.keras_runtime import KerasRuntime, networks_of
        from scanshard.prediction.onnx_runtime import OnnxRuntime
        from scanshard.training.onnx_export import write_onnx

    runtimes, models, differences = (KerasRuntime(backend, options), OnnxRuntime()), {}, list[float]()
    for number, member in enumerate(members):
        log.info("Writing %s as ONNX.", member.folder)
        folder = storage.join(scratch, name := f"model{number}")
        for inside, network, task in networks_of(member):
            write_onnx(network, task, storage.join(folder, inside, GRAPH), GRAPH_WEIGHTS, member.folder)
        _copy_beside(member, folder)
        models[name] = {
            file.path: storage.checksum(storage.join(folder, file.path)) for file in storage.list_files(folder)
        }
        differences += _differences(member, replace(member, folder=folder, packaged=models[name]), *runtimes)
        if not max(differences) <= _TOLERANCE:
            raise ScanshardError(
                f"The ONNX form of {member.folder} differs from it by {max(differences):.2g}, so no package is "
                "written. Check that the model gives numbers, and that no layer of your own draws at random."
            )
    versions = {name: metadata.version(name) for name in ("scanshard", "onnx", "onnxruntime", "tf2onnx")}
    return PackageCard(
        format_version=FORMAT_VERSION,
        name=name_of(members),
        models=models,
        largest_difference=max(differences),
        versions=versions,
    )


def _copy_beside(member: Member, folder: str) -> None:
    """Copies what prediction needs besides the networks. It leaves behind this machine's paths, and any id."""
    changes: dict[str, Any] = {
        name: _without_folders(getattr(member.card, name)) for name in ("model", "options", "dataset_options")
    }
    if member.seen:
        changes["seen_crc32c"] = member.seen.with_key().write(folder)
    write_document(storage.join(folder, CARD), member.card.model_copy(update=changes))
    if stage := member.pooling or member.exams:
        write_document(storage.join(folder, member.stage, CARD), stage)
    if tokenizer := member.card.preprocessing.read_tokenizer(member.folder):
        storage.write_bytes(storage.join(folder, TOKENIZER), tokenizer)


def _without_folders(value: Any) -> Any:
    """
    >>> _without_folders({"labels": "/home/ann/study/labels.csv", "model": "hf://timm/resnet18", "size": 64})
    {'labels': 'labels.csv', 'model': 'hf://timm/resnet18', 'size': 64}
    """
    if isinstance(value, dict):
        return {name: _without_folders(each) for name, each in value.items()}
    return posixpath.basename(value) if isinstance(value, str) and value.startswith(("/", "gs://")) else value


def _differences(member: Member, packaged: Member, keras: Any, onnx: Any) -> Iterator[float]:
    """Runs both forms on synthetic input, through the calls that `predict` makes."""
    form, random = member.card.preprocessing, np.random.default_rng(0)
    batch = stacked([form.synthetic(random) for _ in range(min(form.batch_size, 3))])

    def compared(own: Forward, other: Forward, batch: Arrays) -> Iterator[float]:
        wanted = own(batch)
        for name, found in other(batch).items():
            if name in wanted:
                gaps = np.abs(found - np.asarray(wanted[name])) / max(np.abs(wanted[name]).max(), 1)
                # A volume's output may be its likeliest classes, of which a near tie can go either way.
                yield float(np.nan_to_num(np.quantile(gaps, 1 if name == LOGITS else 0.999), nan=np.inf))

    yield from compared(keras.predictor(member, member.embed), onnx.predictor(packaged, member.embed), batch)
    yield from compared(keras.logits(member), onnx.logits(packaged), batch)
    if member.stage:
        stages = keras.second_stage(member), onnx.second_stage(packaged)
        for length in (5, 40):
            embeddings = random.standard_normal((length, member.embedding_width), np.float32)
            yield from compared(*stages, stacked([member.head.inputs_of(embeddings)]))


def _publish(scratch: str, out: str, new: PackageCard, earlier: PackageCard | None) -> None:
    storage.write_bytes(storage.join(out, _UNFINISHED), b"")
    if earlier and earlier.name != new.name:
        previous = storage.join(out, PREVIOUS)
        make_room(previous, files_of(previous, read_package(previous)) if is_package(previous) else [])
        move_files(files_of(out, earlier), out, previous)
        log.info("The earlier package is kept in %s.", previous)
    storage.copy_folder(scratch, out)
    write_document(storage.join(out, PACKAGE), new)
    storage.delete([storage.join(out, _UNFINISHED)])
