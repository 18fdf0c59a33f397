"""Applies each model's second stage to its own embeddings, and averages them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.prediction.ensemble import Member, exposures, telling_columns
from scanshard.results.competitions.rsna.exam_network import predict_exams
from scanshard.results.competitions.rsna.rules import Exam
from scanshard.support import storage
from scanshard.training.exam_card import FOLDER
from scanshard.training.networks import load_network


def refine(
    members: Sequence[Member],
    embeddings: NDArray[Any],
    rows: pa.Table,
    exams: Sequence[list[int]],
    fingerprints: Collection[str],
) -> list[Exam]:
    """`embeddings` holds each member's features side by side."""
    of_slices = exposures(members, fingerprints, telling_columns(rows))
    known = np.stack([of_slices[:, exam].max(axis=1) for exam in exams], axis=1)
    votes: list[list[Exam]] = [[] for _ in exams]
    start = 0
    for member, is_voter in zip(members, known == known.min(axis=0), strict=True):
        assert member.exams
        features, start = embeddings[:, start : start + member.exams.features], start + member.exams.features
        own = np.flatnonzero(is_voter).tolist()
        network = load_network(storage.join(member.folder, FOLDER), member.exams.network_crc32c)
        for number, predicted in zip(own, predict_exams(network, features, [exams[each] for each in own]), strict=True):
            votes[number].append(predicted)
    return [
        Exam(np.mean([each.labels for each in vote], axis=0), np.mean([each.slices for each in vote], axis=0))
        for vote in votes
    ]
