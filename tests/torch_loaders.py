"""Prints the ids that PyTorch's loaders give, as JSON. It runs in a process of its own, with no TensorFlow."""

import json
import sys

from torch.utils.data import DataLoader

import scanshard


def ids(loader):
    return [id.decode() for batch in loader for id in batch["id"]]


if __name__ == "__main__":
    data, found = scanshard.read(sys.argv[1]), {}
    for start in ("fork", "spawn"):
        how = {"batch_size": 4, "num_workers": 2, "multiprocessing_context": start}
        found[f"by index, {start}"] = ids(DataLoader(data, shuffle=True, **how))
        streams = [data.stream(rank=rank, world_size=2) for rank in range(2)]
        found[f"streamed, {start}"] = [id for stream in streams for id in ids(DataLoader(stream, **how))]
    lasting = DataLoader(data.stream(), batch_size=4, num_workers=2, persistent_workers=True)
    found |= {"first pass": ids(lasting), "second pass": ids(lasting)}
    print(json.dumps(found))
