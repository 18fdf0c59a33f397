"""`train`: from a dataset to a model's folder."""

from contextlib import nullcontext
from typing import Unpack

from scanshard import storage
from scanshard.config.keywords import TrainKeywords
from scanshard.config.options import TrainOptions
from scanshard.config.validation import parse_options
from scanshard.shards.dataset import Dataset
from scanshard.support.console import log
from scanshard.support.host import as_guest
from scanshard.training import devices
from scanshard.training.card import REPORT, ModelCard, read_card
from scanshard.training.folders import Folders
from scanshard.training.plan import make_plan
from scanshard.training.seen import warn_of_copies


@as_guest()
def train(
    dataset: storage.AnyPath, model_dir: storage.AnyPath | None = None, **options: Unpack[TrainKeywords]
) -> ModelCard:
    """Train a model, resuming from the last checkpoint in `model_dir` if there is one.

    `options` are the command's flags. Returns the content of `model.json`.
    """
    checked = parse_options(TrainOptions, options)
    folders = Folders.of(model_dir)
    plan = make_plan(Dataset.open(dataset), checked)
    folders.refuse_strangers()
    warn_of_copies(plan.dataset, plan.training, plan.validation)
    devices.require_reachable(plan.dataset.folder, checked)
    backend = devices.start(checked)
    from scanshard.feeding.reading import naming_damage
    from scanshard.feeding.volume_batches import naming_faults
    from scanshard.reports.training import write_training_report
    from scanshard.training.fitting import fit

    lock = storage.exclusive(folders.lock, folders.model)
    with (
        lock if backend.host == 0 else nullcontext(),
        naming_damage(plan.dataset, plan.dataset.manifest.shards),
        naming_faults(),
    ):
        card, progress, is_new = fit(plan.on(backend.accelerator), backend, folders)
        if card is None:
            return read_card(folders.model)
        write_training_report(storage.join(folders.model, REPORT), card, progress.history)
    log.info(
        "%s Its curves are in %s.",
        f"Wrote the model to {folders.model}." if is_new else f"{folders.model} is up to date.",
        REPORT,
    )
    return card
