"""The sort's first pass: count kept splats, and sample positions for the grid and buckets."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from splatflow.formats.splat_values import Array, Block
from splatflow.splats.sort.morton import PositionSample
from splatflow.splats.sort.records import kept_rows


class Tallying(Protocol):
    """What a writer learns of the kept splats before it packs any. It is a task's result."""

    def add(self, block: Block, rows: Array) -> None: ...


class CloudSurvey(NamedTuple):
    kept: Array
    """The count after each filter, a row per block."""
    position_sample: PositionSample
    sample_rows: Array
    sample_positions: Array
    tallies: list[Tallying]

    @classmethod
    def joined(cls, surveys: Sequence["CloudSurvey"]) -> "CloudSurvey":
        kept, position_sample, rows, positions, tallies = zip(*surveys, strict=True)
        samples = PositionSample.merged(*position_sample), np.hstack(rows), np.vstack(positions)
        return cls(np.vstack(kept), *samples, [tally for some in tallies for tally in some])


def survey_blocks(
    blocks: Iterator[Block],
    starts: Sequence[int],
    masks: Sequence[str],
    rate: float,
    new_tally: Callable[[], Tallying] | None = None,
) -> CloudSurvey:
    """Survey blocks that begin at the source rows `starts`, sampling the share `rate` of them."""
    kept, position_sample = [], PositionSample.none()
    tallies = [new_tally()] if new_tally else []
    sample_rows, sample_positions = [np.empty(0, np.int64)], [np.empty((0, 3), np.float32)]
    chance = random.Random(starts[0])  # numpy's takes a hundredth of a second to import.
    for start in starts:
        block = next(blocks)
        kept.append([np.count_nonzero(block[mask]) for mask in masks])
        if "position" in block and len(rows := kept_rows(block)):
            for tally in tallies:
                tally.add(block, rows)
            position_sample = position_sample.including(block["position"], rows)
            # One from each stretch, at random, since a stride could fall in step with the scan.
            count = math.ceil(len(rows) * rate)
            shifts = np.frombuffer(chance.randbytes(4 * count), np.uint32) / 2**32
            places = ((np.arange(count) + shifts) / rate).astype(np.intp)
            drawn = rows[places[places < len(rows)]]
            sample_rows.append(np.add(drawn, start, dtype=np.int64))
            sample_positions.append(block["position"][drawn])
        del block  # Or it is held while the next is read.
    counts = np.array(kept, np.int64).reshape(len(starts), len(masks))
    return CloudSurvey(
        counts,
        position_sample,
        np.concatenate(sample_rows),
        np.concatenate(sample_positions),
        tallies,
    )
