"""Plans the whole RSNA training set from a simulated listing, up to the moment that workers would start."""

import json
import sys
import time
from collections.abc import Sequence

from scanshard import storage
from scanshard.config.options import ConvertOptions
from scanshard.shards.inputs import Listing, chosen_options, dataset_fingerprint
from scanshard.shards.survey import survey
from scanshard.shards.tasks import Job
from scanshard.shards.workspace import Workspace
from scanshard.sources.rsna_tables import EXAM_LABELS, ID_COLUMNS, SLICE_LABEL
from scanshard.tables import write_table

SLICES, EXAMS, RECORD_BYTES = 1_790_594, 7279, 500_000  # the size that gives 9,000 shards


class Simulated:
    workers = 2

    def run(self, stage: str, task_files: Sequence[str], *, nearby: bool = False) -> None:
        if stage == "write":
            print(f"Planned {len(task_files):,} tasks in {time.perf_counter() - started:.0f} s")
            sys.exit()
        for task_file in task_files:
            totals = {"weight": 1, "expected": 1, "records": 1, "bytes": RECORD_BYTES, "seconds": 0.005}
            storage.write_text(json.loads(storage.read_bytes(task_file))["result"], json.dumps(totals))


def ids(number: int) -> tuple[str, str, str]:
    exam = number * EXAMS // SLICES
    return f"{exam:012x}", f"{exam + 2**40:012x}", f"{number + 2**44:012x}"


if __name__ == "__main__":
    root, options = sys.argv[1], ConvertOptions()
    rows = ((*ids(number), int(number % 18 == 0), *[0] * len(EXAM_LABELS)) for number in range(SLICES))
    write_table(f"{root}/train.csv", (*ID_COLUMNS, SLICE_LABEL, *EXAM_LABELS), rows)
    files = [
        storage.FileInfo("train/{}/{}/{}.dcm".format(*ids(number)), 525_000 + number % 999, 10**18 + number)
        for number in range(SLICES)
    ]
    listing, started = Listing(root, [storage.FileInfo("train.csv", 1, 1), *files]), time.perf_counter()
    dataset_fingerprint("rsna", listing, options)
    workspace = Workspace(Job("rsna", root, chosen_options(options), f"{root}/dataset"), Simulated())
    workspace.run(survey(workspace, listing, options, 2).tasks)
