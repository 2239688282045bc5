"""Type aliases for values that come from the user, and so can have any type."""

import os
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

#: A batch: what the model gets.
Example: TypeAlias = Any
#: What the model returns for a batch.
Output: TypeAlias = Any
#: Anything that can be iterated again and again, or a DataModule.
Dataset: TypeAlias = Any
#: A torch module with the user's methods, such as `review`.
UserModel: TypeAlias = Any
#: One optimizer wrapper or a dict of them, as the user has chosen.
UserOptimizer: TypeAlias = Any
#: A Hook, or any other object with some of its events.
UserHook: TypeAlias = Any
#: A Trigger, `(period, unit)` or a function of the counters.
UserTrigger: TypeAlias = Any
#: What a `state_dict` returns, a logged value, or the setting of an option.
UserValue: TypeAlias = Any
#: An object of a library that has no types, such as a summary writer or a progress bar.
Untyped: TypeAlias = Any

Review: TypeAlias = dict[str, UserValue]
Summary: TypeAlias = dict[str, UserValue]
Checkpoint: TypeAlias = dict[str, UserValue]
#: What an update has counted, by name.
Counts: TypeAlias = dict[str, float]
Device: TypeAlias = torch.device | str | int | None
PathLike: TypeAlias = str | os.PathLike[str]
#: What a step returns. The last three are the batch, the model's output and the review. In
#: training, the loss comes before them.
Results: TypeAlias = tuple[UserValue, ...]
#: The batches of one update. Each comes with its index in the epoch, and with whether the ranks
#: average their gradients after it.
Batches: TypeAlias = Iterable[tuple[int, Example, bool]]
