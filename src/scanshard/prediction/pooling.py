"""Applies each model's attention pooling to its own embeddings of a unit, and averages the answers."""

from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
import pyarrow as pa

from scanshard.prediction.ensemble import Member, exposures, telling_columns
from scanshard.prediction.mask_maps import MaskMap
from scanshard.prediction.parts import MAP_COLUMNS, Parts
from scanshard.prediction.results import Pooled
from scanshard.support import storage
from scanshard.support.progress import progress
from scanshard.tasks import task_for
from scanshard.tasks.units import Units
from scanshard.training.bags import bags_of
from scanshard.training.card import schema_of
from scanshard.training.networks import load_network
from scanshard.training.pooling import attending
from scanshard.training.pooling_card import FOLDER


def pool(
    members: Sequence[Member], fingerprints: Collection[str], parts: Parts, rows: pa.Table, units: Units
) -> Pooled:
    """Only one unit's embeddings are in memory at a time."""
    cards = [member.pooling for member in members if member.pooling]
    tasks = [
        task_for(schema_of(member.card).target, card.statistics) for member, card in zip(members, cards, strict=True)
    ]
    attends = [
        attending(load_network(storage.join(member.folder, FOLDER), card.network_crc32c))
        for member, card in zip(members, cards, strict=True)
    ]
    width, known = tasks[0].outputs, exposures(members, fingerprints, telling_columns(rows))
    ends, places = (
        np.cumsum([width, *(card.width for card in cards)]),
        rows.select(MAP_COLUMNS),
    )
    bags = bags_of(rows, units, any(card.ordered for card in cards))
    found = Pooled(*(np.zeros((count, width)) for count in (len(rows), len(bags), len(rows))))
    with progress("Pooling", len(bags), "units") as show:
        for number, bag in enumerate(bags):
            stored: Any = np.stack(
                [MaskMap.unpacked(parts.read_map(row)).predicted for row in places.take(bag).to_pylist()]
            )
            found.records[bag], *embeddings = np.split(stored, ends[:-1], axis=1)
            exposure = known[:, bag].max(axis=1)
            voters = np.flatnonzero(exposure == exposure.min())
            for at in voters:
                logits, attention = attends[at](embeddings[at])
                outputs = tasks[at].activate(keras.ops.convert_to_tensor(logits[None]))
                found.units[number] += np.asarray(outputs)[0] / len(voters)
                found.attention[bag] += attention / len(voters)
            show(number + 1)
    return found
