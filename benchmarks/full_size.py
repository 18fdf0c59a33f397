"""Plans a large conversion from a simulated listing, up to the moment that workers would start.

`python -m benchmarks.full_size rsna|dicom COUNT FOLDER` prints the seconds and the number of tasks. The time that the
simulated workers take is left out, and so is making the tables.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from scanshard.shards.conversion import run_conversion
from scanshard.shards.inputs import Listing
from scanshard.shards.item_batch import ItemBatch
from scanshard.sources.rsna_tables import EXAM_LABELS, ID_COLUMNS, SLICE_LABEL
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.hashing import pseudonym
from scanshard.support.pseudonyms import sealed
from scanshard.support.storage.files import Files

RSNA_SLICES = 1_790_594
PER_EXAM, RECORD_BYTES = 246, 500_000  # the size that gives RSNA 9,000 shards


class Planned(Exception):
    """Ends the conversion when its plan is written."""


class Simulated:
    workers, seconds = 2, 0.0

    def run(self, stage: str, task_files: Sequence[str], *, run_locally: bool = False) -> None:
        if stage == "write":
            raise Planned(len(task_files))
        started = time.perf_counter()
        for task_file in task_files:
            task = json.loads(storage.read_bytes(task_file))
            if stage == "probe":
                headers = json.dumps([header(path) for path, *_ in task["arguments"]["files"]])
                result = sealed(headers.encode(), task["arguments"]["seal"])
            else:
                weight = ItemBatch.from_json(task["arguments"]["item_batch"]).items[0].weight
                sample = {"weight": weight, "expected": 1, "records": 1, "bytes": RECORD_BYTES, "seconds": 0.005}
                result = json.dumps(sample).encode()
            storage.write_bytes(task["result"], result)
        self.seconds += time.perf_counter() - started


def header(path: str) -> dict[str, Any]:
    patient, study, series, _ = path.split("/")
    names = {"patient": patient, "study": study, "series": series, "instance": pseudonym("instance", path)}
    common = {"chosen": True, "hounsfield": True, "modality": "CT", "description": "CHEST", "frames": 1}
    return common | {"pixels": 512**2, "pixel_bytes": 2} | names


def ids(number: int) -> tuple[str, str, str]:
    exam = number // PER_EXAM
    return f"{exam:012x}", f"{exam + 2**40:012x}", f"{number + 2**44:012x}"


def plan_rsna(root: str, count: int) -> tuple[float, int]:
    rows = (f"{','.join(ids(number))},{int(number % 18 == 0)}{',0' * len(EXAM_LABELS)}" for number in range(count))
    _write(f"{root}/train.csv", ",".join((*ID_COLUMNS, SLICE_LABEL, *EXAM_LABELS)), rows)

    def path(number: int) -> str:
        return "train/{}/{}/{}.dcm".format(*ids(number - 1)) if number else "train.csv"

    return _plan("rsna", root, ConvertOptions(), path, count + 1)


def plan_dicom(root: str, count: int) -> tuple[float, int]:
    """Two exams for each patient, paths of 53 characters, and a table with a row for each patient."""
    patients = range(count // (2 * PER_EXAM) + 1)
    _write(f"{root}/labels.csv", "PatientID,label", (f"P{number:08d},{number % 2}" for number in patients))

    def path(number: int) -> str:
        return "P{:08d}/{}/{}/{}.dcm".format(number // (2 * PER_EXAM), *ids(number))

    return _plan("dicom", root, ConvertOptions(labels=f"{root}/labels.csv"), path, count)


def _write(path: str, heading: str, rows: Iterator[str]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(f"{heading}\n")
        file.writelines(f"{row}\n" for row in rows)


def _plan(kind: str, root: str, options: ConvertOptions, path: Callable[[int], str], count: int) -> tuple[float, int]:
    files = Files.of(storage.FileInfo(path(number), 525_000 + number % 999, 10**18 + number) for number in range(count))
    workers, started = Simulated(), time.perf_counter()
    try:
        run_conversion(kind, Listing(root, files), f"{root}/dataset", options, workers)
    except Planned as planned:
        return time.perf_counter() - started - workers.seconds, planned.args[0]
    raise AssertionError("the conversion went on without its workers")


if __name__ == "__main__":
    kind, count, folder = sys.argv[1:]
    print(*{"rsna": plan_rsna, "dicom": plan_dicom}[kind](folder, int(count)))
