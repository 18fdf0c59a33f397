"""`python -m benchmarks.volume_model DATASET OUT` trains `unet3d` briefly and predicts one case.

It prints the seconds of a step and of the case, the case's shape, and the number of weights.
"""

import csv
import sys
import time

import scanshard
from scanshard.prediction.decoders import VolumeMasks
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import stored_cases
from scanshard.support.host import replaced
from scanshard.support.memory import reuse_freed_memory


def main(dataset: str, out: str) -> None:
    reuse_freed_memory()
    card = scanshard.train(dataset, f"{out}/model", patch="64,64,64", epochs=1, overwrite=True)
    with open(f"{out}/model/history.csv") as file:
        step = 2 / float(next(csv.DictReader(file))["images_per_second"])
    seconds, untimed = [], VolumeMasks._volume

    def timed(*arguments: object) -> object:
        started, found = time.perf_counter(), untimed(*arguments)
        seconds.append(time.perf_counter() - started)
        return found

    with replaced(VolumeMasks, "_volume", timed):
        scanshard.predict(f"{out}/model", dataset, f"{out}/predictions")
    from scanshard.training.networks import load_model

    (case,) = stored_cases(Dataset.open(dataset), ["validation"])
    print(step, *seconds, ",".join(map(str, case.grid.shape)), load_model(f"{out}/model", card).count_params())


if __name__ == "__main__":
    main(*sys.argv[1:])
