"""How the files beside this one were made. It runs only with the second release's code and its tests' builders:

PYTHONPATH=RELEASE/src:RELEASE python make.py /study

The release stores absolute paths, so the folder to work in should have a neutral name.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
from scanshard.shards.tasks import run_task
from scanshard.synthetic.ct import write_rsna
from scanshard.synthetic.volumes import write_volumes

import scanshard
from tests import slide_support, support, tiny_transformers, volume_support
from tests.slide_support import square, write_geojson, write_slide
from tests.support import COMMAND, naive_rle, noise, write_csv

HERE = Path(__file__).resolve().parent
CASES = json.loads((HERE / "cases.json").read_text())
SOURCES = Path("sources")
TIME = 1_700_000_000  # whole seconds, which an archive keeps exactly
TINY = '''"""A few hundred weights for any picture."""

import keras


def network(spec):
    layers = [keras.Input(spec.input_shape), keras.layers.Rescaling(2, -1)]
    layers += [keras.layers.Conv2D(4, 3, padding="same", activation="tanh")]
    layers += [] if spec.task == "segment" else [keras.layers.GlobalAveragePooling2D()]
    return keras.Sequential([*layers, keras.layers.Dense(spec.outputs)])
'''
RUN = """output: run
convert: {kind: images, source: sources/photos, size: 16, validation: 0.25}
train: {model: "tiny:network", epochs: 2, learning_rate: 0.05}
"""
ARCHIVES = {
    "sources": ["sources", "encoders", "tiny.py"],
    "datasets": ["datasets", "examples", "embeddings"],
    "models": ["models"],
    "predictions": ["predictions", "raw-predictions"],
    "runs": ["unfinished", "run", "run.yaml"],
}


def painted(labels, seed):
    """A colour for each class, so that a tiny model draws masks that are not empty."""
    colours = np.array([(200, 140, 170), (60, 40, 160), (40, 170, 60)], np.uint8)
    return colours[labels] + noise((*labels.shape, 3), seed, 4, np.uint8) * 8


def boxes(side, shift):
    """Two classes' boxes, as a mask and by their corners."""
    corners = np.array([(1, 1, 7, 8), (8, 6, 13, 13)]) * side // 16 + shift
    labels = np.zeros((side, side), np.uint8)
    for value, (left, top, right, bottom) in enumerate(corners, start=1):
        labels[top:bottom, left:right] = value
    return labels, corners.tolist()


def write_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(pixels))


def write_labelled():
    scans = support.read_csv(support.write_scans(SOURCES / "scans", patients=8))
    splits = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
    findings = [(row["file"], row["label"], "" if at == 3 else at % 2, splits[at // 2]) for at, row in enumerate(scans)]
    write_csv(SOURCES / "findings.csv", [("file", "cyst", "mass", "split"), *findings])
    photos = sorted(support.write_photos(SOURCES / "photos", 4).glob("*/*.jpg"))
    ages = [(f"{path.parent.name}/{path.name}", 30.5 + 3.25 * at, f"P{at // 2}") for at, path in enumerate(photos)]
    write_csv(SOURCES / "ages.csv", [("file", "age", "patient_id"), *ages])
    support.write_flower_records(SOURCES / "tfrecords")
    support.write_comments(SOURCES / "text/train.csv", 24)
    write_rsna(str(SOURCES / "rsna"), exams=6, test_exams=1, slices=3, size=16)
    for number in range(6):
        values = volume_support.scan(number, (8, 8, 6)) // 4 + 150 * (number % 2)
        slices = volume_support.series(values, patient=f"P{number}")
        for at, each in enumerate(slices):
            support.save(each, SOURCES / f"series/P{number}/{at}.dcm")
    write_csv(SOURCES / "series.csv", [("patient_id", "label"), *((f"P{at}", "AB"[at % 2]) for at in range(6))])
    for number in range(6):
        pixels = slide_support.tissue(32, 32, number) + np.uint8([50 * (number % 2), 0, 0])
        write_slide(SOURCES / f"slides/s{number}.tif", pixels, tile=(16, 16))
    write_csv(SOURCES / "slides/labels.csv", [("slide", "label"), *((f"s{at}", "AB"[at % 2]) for at in range(6))])


def write_masked():
    runs = [("ImageId", "EncodedPixels")]
    for number in range(6):
        mask = boxes(16, number % 3)[0] == 1
        pixels = noise(seed=number, high=300) + np.uint16(1500) * mask
        film = support.dicom(pixels, Modality="CR", PatientID=f"P{number}")
        support.save(film, SOURCES / f"films/film{number}.dcm")
        runs.append((f"film{number}", naive_rle(mask)))
        labels = boxes(24, number % 3)[0]
        write_png(SOURCES / f"glands/images/{number}.png", painted(labels, number))
        write_png(SOURCES / f"glands/masks/{number}.png", labels)
    write_csv(SOURCES / "runs.csv", runs)
    write_volumes(str(SOURCES / "volumes"), cases=4, size=12)
    runs = [("id", "encoding")]
    for number in range(4):
        labels, corners = boxes(64, 2 * number)
        split = "train" if number < 3 else "test"
        write_slide(SOURCES / f"hubmap/{split}/slide{number}.tiff", painted(labels % 2, number), mpp=None)
        if split == "train":
            runs.append((f"slide{number}", naive_rle(labels == 1)))
            write_slide(SOURCES / f"outlined/{number}.tif", painted(labels, number))
            shapes = zip(("Tumor", "Stroma"), (square(*each) for each in corners), strict=True)
            write_geojson(SOURCES / f"outlined/{number}.geojson", *shapes)
    write_csv(SOURCES / "hubmap/train.csv", runs)


def write_inputs():
    write_labelled()
    write_masked()
    tiny_transformers.write_vit(Path("encoders/vit"))
    tiny_transformers.write_roberta(Path("encoders/roberta"))
    Path("tiny.py").write_text(TINY)
    for path in Path().rglob("*"):
        os.utime(path, (TIME, TIME))


def convert(name, case):
    manifest = scanshard.convert(case["kind"], SOURCES / case["source"], f"datasets/{name}", **case["options"])
    Path("examples").mkdir(exist_ok=True)
    for form in ("raw", "prepared"):
        arrays = {
            f"{split}|{example['id'].decode()}|{key}": value
            for split in manifest.splits
            for example in scanshard.read(f"datasets/{name}", split, raw=form == "raw")
            for key, value in example.items()
            if key != "id"
        }
        np.savez(f"examples/{name}-{form}.npz", **arrays)


def predict(model, dataset, out, **options):
    """Keeps only the files that hold answers."""
    scanshard.predict(model, dataset, out, **options)
    for path in sorted(Path(out).rglob("*"), reverse=True):
        name = path.relative_to(out).as_posix()
        is_preview = path.suffix == ".html" or (name.startswith("slides/") and path.suffix == ".png")
        if is_preview or name.startswith((".", "parts")):
            path.rmdir() if path.is_dir() else path.unlink()


def train(name, case):
    dataset, model, options = f"datasets/{case['dataset']}", Path("models", name), case["options"]
    if name == "folds":
        for fold in range(2):
            scanshard.train(dataset, model / f"fold{fold}", fold=fold, **options)
    else:
        scanshard.train(dataset, model, **options)
    if name == "rsna":
        scanshard.train_exams(dataset, model, epochs=2, length=4)
    for path in list(model.rglob("checkpoints")):
        if options.get("model") != "tiny:network" or path.parent.name in ("exams", "pooling"):
            shutil.rmtree(path)  # three times the size of the model
    predict(model, dataset, f"predictions/{name}", split="all")
    predict(model, SOURCES / CASES["datasets"][case["dataset"]]["source"], f"raw-predictions/{name}")


class Killed(support.SerialExecutor):
    """Dies after the second task that writes records."""

    def run(self, stage, task_files, *, nearby=False):
        for task_file in task_files:
            if self.stages.count("write") == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            self.stages.append(stage)
            run_task(task_file)


def convert_until_killed():
    case = CASES["unfinished"]["conversion"]
    support.convert(case["kind"], SOURCES / case["source"], "unfinished/dataset", Killed(), **case["options"])


def leave_unfinished():
    assert subprocess.run([sys.executable, HERE / "make.py", "--killed"]).returncode == -signal.SIGKILL
    case = CASES["unfinished"]["training"]
    dataset, model = f"datasets/{case['dataset']}", Path("unfinished/model")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in case["options"].items()]
    with subprocess.Popen([*COMMAND, "train", dataset, model, *flags, "--checkpoint-seconds=0"]) as process:
        while not list(model.glob("checkpoints/step-00000001[4-9].npz")):
            assert process.poll() is None
            time.sleep(0.001)
        process.terminate()
    assert not (model / "model.json").exists()
    scanshard.train(dataset, shutil.copytree(model, "resumed"), **case["options"])
    predict("resumed", dataset, "unfinished/predictions", split="all")


def write_configs():
    for source in sorted({case["source"] for case in CASES["datasets"].values()} - {"films", "series"}):
        scanshard.init(SOURCES / source, f"init-{source}.yaml")
        shutil.copy(f"init-{source}.yaml", HERE / "configs")
    scanshard.compile(HERE / "configs/cloud.yaml", "cloud-pipeline.yaml")  # proves that the release takes it
    Path("run.yaml").write_text(RUN)
    subprocess.run([*COMMAND, "run", "run.yaml"], check=True)


def pack():
    def kept(member):
        path = Path(member.name)
        # TensorBoard's logs name the machine, and the reports are large.
        if "logs" in path.parts or path.suffix == ".html":
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

    for name, paths in ARCHIVES.items():
        with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
            for path in paths:
                archive.add(path, filter=kept)


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    write_inputs()
    for name, case in CASES["datasets"].items():
        convert(name, case)
    scanshard.embed("encoders/vit", "datasets/slide-classes", "embeddings")
    for name, case in CASES["models"].items():
        train(name, case)
    predict("models/folds", "datasets/folds", "predictions/out-of-fold", split="validation")
    leave_unfinished()
    write_configs()
    pack()


if __name__ == "__main__":
    convert_until_killed() if sys.argv[1] == "--killed" else main(sys.argv[1])
