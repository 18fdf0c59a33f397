"""Applies each model's second stage to its own embeddings, and averages them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard import storage
from scanshard.competitions.rsna.exam_network import predict_exams
from scanshard.competitions.rsna.rules import Exam
from scanshard.prediction.ensemble import Member, voters
from scanshard.training.exam_card import FOLDER
from scanshard.training.networks import load_network


def refine(
    members: Sequence[Member], embeddings: NDArray[Any], rows: pa.Table, exams: Sequence[list[int]], fingerprint: str
) -> list[Exam]:
    """`embeddings` holds each member's features side by side."""
    split_of = rows["split"].to_pylist()
    votes: list[list[Exam]] = [[] for _ in exams]
    start = 0
    for member in members:
        assert member.exams
        features, start = embeddings[:, start : start + member.exams.features], start + member.exams.features
        splits = {split for split in set(split_of) if member in voters(members, fingerprint, split)}
        own = [number for number, exam in enumerate(exams) if split_of[exam[0]] in splits]
        network = load_network(storage.join(member.folder, FOLDER), member.exams.network_crc32c)
        for number, predicted in zip(own, predict_exams(network, features, [exams[each] for each in own]), strict=True):
            votes[number].append(predicted)
    return [
        Exam(np.mean([each.labels for each in vote], axis=0), np.mean([each.slices for each in vote], axis=0))
        for vote in votes
    ]
