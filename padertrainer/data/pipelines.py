"""Copies of a lazy_dataset pipeline: a part of it, or all of it without shuffling and batching."""

import copy
import operator

import numpy as np

from padertrainer._types import Dataset

_JOINING = ('ConcatenateDataset', 'IntersperseDataset')
_ORDERING = ('ReShuffleDataset', 'LocalShuffleDataset', 'PrefetchDataset', 'CycleDataset')


def part_of(pipeline: Dataset, part: slice) -> Dataset:
    """Cut the pipeline at its last stages that have indices."""
    if pipeline.indexable:
        try:
            pipeline.keys()
        except (NotImplementedError, AssertionError):
            # The dataset has no keys, or they are not unique.
            # A slice claims to have keys anyway, which breaks `cache(lazy=False)`. Batches of one
            # item, unpacked again, make no such claim.
            return pipeline[part].batch(1).map(operator.itemgetter(0))
        return pipeline[part]
    stage = copy.copy(pipeline)
    if hasattr(stage, 'input_dataset'):
        stage.input_dataset = part_of(stage.input_dataset, part)
        if hasattr(stage, '_permutation'):
            stage._permutation = np.arange(len(stage.input_dataset))  # noqa: SLF001 (lazy_dataset)
    elif type(stage).__name__ in _JOINING:
        stage = type(stage)(*[part_of(inner, part) for inner in stage.input_datasets])
    else:
        raise TypeError(f'shard cannot split a {type(stage).__name__}. Shard its inputs.')
    return stage


def item_by_item(pipeline: Dataset) -> Dataset:
    """Return the pipeline in the order of its sources, with batches of one item."""
    kind = type(pipeline).__name__
    if kind in _JOINING:
        first, *others = map(item_by_item, pipeline.input_datasets)
        return first.concatenate(*others)
    if not hasattr(pipeline, 'input_dataset') or kind == 'SliceDataset':
        return pipeline
    inner = item_by_item(pipeline.input_dataset)
    if kind in _ORDERING or kind.endswith('CacheDataset'):  # a cache would keep what is loaded here
        return inner
    if kind in ('BatchDataset', 'DynamicBucketDataset'):
        return inner.batch(1)
    stage = copy.copy(pipeline)
    stage.input_dataset = inner
    return stage


def sources_of(pipeline: Dataset) -> list[Dataset]:
    """Return the stages at which `part_of` cuts."""
    if pipeline.indexable:
        return [pipeline]
    if hasattr(pipeline, 'input_dataset'):
        return sources_of(pipeline.input_dataset)
    if type(pipeline).__name__ not in _JOINING:
        raise TypeError(f'A {type(pipeline).__name__} has no indices.')
    return [source for inner in pipeline.input_datasets for source in sources_of(inner)]
