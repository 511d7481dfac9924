"""Choose how a job reads its columns, without importing dask.array for those that are ours."""

from collections.abc import Sequence

from splatflow.engine.columns import Column, Joined, Mapped, Source, ancestry
from splatflow.engine.reading import Reading


def reading_of(columns: Sequence[Column]) -> Reading:
    if all(isinstance(column, Source | Mapped | Joined) for column in ancestry(columns)):
        return Reading(columns)
    from splatflow.engine.sharing import GraphReading

    return GraphReading(columns)
