"""A seeded state machine: a study is disturbed at random, rerun, and compared with a run in empty folders.

After every step the results equal the fresh run's, work whose inputs are unchanged has not been redone, and a finished
model can be used, even straight after a kill.
"""

import os
import random
import shutil
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest

import scanshard
from scanshard.support.storage.local import LocalStore
from tests.support import (
    CountingExecutor,
    convert,
    dicom,
    index,
    manifest,
    noise,
    probabilities,
    read_csv,
    rejects,
    save,
    shard_bytes,
    stamps,
    weights,
    write_csv,
    write_scans,
)

HARMLESS = ["nothing", "touch", "copy", "add_stray"]
CHANGES = [
    "swap",
    "edit_label",
    "edit_pixels",
    "damage",
    "remove",
    "add_patient",
    "add_unlabelled",
    "change_split",
    "resize",
]
OTHERS = ["change_shard_size", "lose_shard", "change_rate"]


class Killed(BaseException):
    """Passes every `except Exception`, and no write succeeds after it, as if the process were gone."""


@contextmanager
def killed_after(writes):
    """Yields a list that gets the path of each file that is published or deleted."""
    done = []

    def counting(method):
        def counted(self, path, *more, **keywords):
            if len(done) >= writes:
                raise Killed
            done.append(path)
            return method(self, path, *more, **keywords)

        return counted

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("publish", "delete"):
            patch.setattr(LocalStore, name, counting(getattr(LocalStore, name)))
        yield done


class Study:
    def __init__(self, folder, seed, trains):
        self.folder, self.out, self.source = folder, folder / "out", folder / "scans"
        self.random, self.trains, self.count = random.Random(seed), trains, 0
        self.converting = {"shard_mb": 0.003, "max_rejected": 0.5}
        self.training = {"model": "tests.custom_model:tiny", "epochs": 2, "batch_size": 8, "augment": False}
        write_scans(self.source, patients=12, each=3)
        self.changed = set()  # the inputs that a rerun may have to read

    # What can happen to a study.

    def nothing(self):
        pass

    def touch(self):
        for path in [self.source / "labels.csv", *self.random.sample(self.scans(), 5)]:
            os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))

    def copy(self):
        self.source = shutil.copytree(self.source, self.folder / f"copy{self.count}", copy_function=shutil.copy)

    def add_stray(self):
        (self.source / f"notes{self.count}.txt").write_text("Not an input.")

    def edit_label(self):
        labels, name = self.labels(), self.name_of(self.pick())
        self.write_labels(labels | {name: 1 - labels[name]})

    def edit_pixels(self):
        scan = self.pick()
        scan.write_bytes(scan.read_bytes()[:-2] + bytes([self.count, 4]))

    def swap(self):
        """As after unzipping, the two have one size and one time."""
        first, second = self.pick(), self.pick()
        os.utime(second, ns=(0, first.stat().st_mtime_ns))
        convert(
            "dicom",
            self.source,
            self.out / "dataset",
            labels=self.source / "labels.csv",
            refresh=True,
            **self.converting,
        )
        if first != second:
            first.rename(self.source / "aside")
            second.rename(first)
            (self.source / "aside").rename(second)

    def damage(self):
        scan = self.pick()
        scan.write_bytes(scan.read_bytes()[: self.random.choice([140, -50])])

    def remove(self):
        scan = self.pick()
        self.write_labels({name: label for name, label in self.labels().items() if name != self.name_of(scan)})
        scan.unlink()

    def add_patient(self):
        self.write_labels(self.labels() | {self.add_unlabelled(): self.count % 2})

    def add_unlabelled(self):
        name, pixels = f"new{self.count}.dcm", noise(seed=1000 + self.count, high=100) + 1000
        save(dicom(pixels, PatientID=name, RescaleSlope=1, RescaleIntercept=-1024), self.source / name)
        self.changed.add(name)
        return name

    def change_split(self):
        self.converting |= {"seed": self.count, "validation": self.random.choice([0.2, 0.35])}

    def resize(self):
        self.converting["size"] = 8 if self.converting.get("size") == 12 else 12
        self.changed |= set(map(self.name_of, self.scans()))

    def change_shard_size(self):
        self.converting["shard_mb"] = 0.002 if self.converting["shard_mb"] == 0.003 else 0.003

    def lose_shard(self):
        shard = self.random.choice(sorted(shard_bytes(self.out / "dataset")))
        self.changed |= {row["id"] for row in index(self.out / "dataset") if row["shard"] == shard}
        (self.out / "dataset" / shard).unlink()

    def change_rate(self):
        self.training["learning_rate"] = 0.01 + self.count / 1000

    # Helpers of those.

    def scans(self):
        return sorted(self.source.rglob("*.dcm"))

    def name_of(self, scan):
        return scan.relative_to(self.source).as_posix()

    def pick(self):
        """One labelled scan that is in the dataset, noted as changed."""
        name = self.random.choice(sorted(self.labels().keys() & {row["id"] for row in index(self.out / "dataset")}))
        self.changed.add(name)
        return self.source / name

    def labels(self):
        return {row["file"]: int(row["label"]) for row in read_csv(self.source / "labels.csv")}

    def write_labels(self, labels):
        write_csv(self.source / "labels.csv", [("file", "label"), *labels.items()])

    # Running and checking.

    def run(self, out, executor=None):
        labels = self.source / "labels.csv"
        convert("dicom", self.source, out / "dataset", executor, labels=labels, refresh=True, **self.converting)
        if self.trains:
            scanshard.train(out / "dataset", out / "model", refresh=True, **self.training)
            scanshard.predict(out / "model", out / "dataset", out / "predictions", split="all")

    def step(self, event, *, kill):
        self.count += 1
        dataset, fresh, executor = self.out / "dataset", self.folder / f"fresh{self.count}", CountingExecutor()
        before = stamps(dataset), stamps(self.out / "model", "model.*"), stamps(self.out, "predictions/.parts/*/*")
        trained_on = manifest(dataset)["training_fingerprint"]
        getattr(self, event)()
        # All that the fresh conversion knows of the earlier one is its splits, which a refresh keeps.
        (fresh / "dataset/.scanshard").mkdir(parents=True)
        for name in ("index.parquet", ".scanshard/README"):
            shutil.copy(dataset / name, fresh / "dataset" / name)
        splits = {row["patient"]: row["split"] for row in index(dataset)}
        with killed_after(10**9) as writes:
            self.run(fresh)
        for _ in range(kill):
            with killed_after(self.random.randrange(len(writes))):
                self.run(self.out, executor)
            self.assert_nothing_is_lost()
        self.run(self.out, executor)

        assert shard_bytes(dataset) == shard_bytes(fresh / "dataset")
        assert (index(dataset), rejects(dataset)) == (index(fresh / "dataset"), rejects(fresh / "dataset"))
        assert event == "change_split" or all(
            splits.get(row["patient"], row["split"]) == row["split"] for row in index(dataset)
        )
        ours, theirs = (manifest(each) for each in (dataset, fresh / "dataset"))
        for name in ("fingerprint", "training_fingerprint", "inputs", "splits", "facts", "schema", "classes"):
            assert ours[name] == theirs[name], name
        assert executor.read["write"] <= self.changed | rejects(dataset).keys()
        if event in HARMLESS:
            assert not {"sample", "write", "join"} & set(executor.stages)
            assert (stamps(dataset), stamps(self.out, "predictions/.parts/*/*")) == (before[0], before[2])
        if self.trains:
            self.assert_the_model_is_right(event, fresh, before[1], trained_on)
        self.changed.clear()

    def assert_the_model_is_right(self, event, fresh, before, trained_on):
        model, is_same_data = self.out / "model", trained_on == manifest(self.out / "dataset")["training_fingerprint"]
        assert is_same_data or event in set(CHANGES) - {"add_unlabelled"}
        if is_same_data and event != "change_rate":
            assert stamps(model, "model.*") == before
            # It is kept when only the shards' size changes, though a fresh run then draws records in another order.
            scanshard.predict(model, fresh / "dataset", fresh / "predictions", split="all")
        else:
            np.testing.assert_allclose(weights(model), weights(fresh / "model"), atol=1e-5)
        assert probabilities(self.out / "predictions") == pytest.approx(probabilities(fresh / "predictions"), abs=1e-5)

    def assert_nothing_is_lost(self):
        if (self.out / "dataset/manifest.json").exists() and not self.changed:
            scanshard.verify(self.out / "dataset")
        if self.trains:
            scanshard.predict(self.out / "model", self.source, self.folder / "meanwhile")
            assert probabilities(self.folder / "meanwhile")


def play(folder, seed, events, *, trains):
    study = Study(folder, seed, trains)
    study.run(study.out)
    for event in study.random.sample(events, len(events)):
        kill = study.random.choice([0, 1, 2][: 2 if trains else 3])
        print(f"{event}, killed {kill} times")
        study.step(event, kill=kill)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 30))])
def test_conversions(tmp_path, seed):
    play(tmp_path, seed, [*HARMLESS, *CHANGES, *OTHERS] * 2, trains=False)


def test_a_kill_between_the_rejects_and_the_manifest_is_no_damage(tmp_path, said):
    study = Study(tmp_path, 0, trains=False)
    study.run(study.out)
    study.add_stray()
    with mock.patch("scanshard.shards.destination.write_document", side_effect=Killed), pytest.raises(Killed):
        study.run(study.out)
    assert scanshard.verify(study.out / "dataset").inputs.skipped == len(rejects(study.out / "dataset")) - 1
    assert "rejects.jsonl is newer than the manifest" in said()


@pytest.mark.slow
def test_a_short_study(tmp_path):
    play(tmp_path, 0, ["copy", "edit_label"], trains=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 5))
def test_a_long_study(tmp_path, seed):
    play(tmp_path, seed, [*HARMLESS, *CHANGES, *OTHERS], trains=True)


@pytest.mark.long
def test_a_kill_at_any_write_of_a_new_model_leaves_a_finished_one(tmp_path):
    study = Study(tmp_path, 0, trains=True)
    study.run(study.out)
    dataset, model, old = study.out / "dataset", study.out / "model", weights(study.out / "model")
    options = study.training | {"seed": 1, "refresh": True}
    with killed_after(10**9) as writes:
        scanshard.train(dataset, shutil.copytree(model, tmp_path / "whole"), **options)
    new, found = weights(tmp_path / "whole"), []
    for point in range(len(writes) - 5, len(writes)):  # the network, its history, what it saw, its card, its report
        copy = shutil.copytree(model, tmp_path / f"killed{point}")
        with killed_after(point):
            scanshard.train(dataset, copy, **options)
        (member,) = scanshard.open_ensemble(copy)
        assert member.seen
        found += [name for name, each in (("old", old), ("new", new)) if np.allclose(weights(member.folder), each)]
    assert found == ["old"] * 4 + ["new"]
