"""Saving the state that differs between ranks, and fitting it to other ranks on a resume.

A checkpoint's entry 'run' has the parts that all ranks share, and under 'ranks' those of each rank.
The entry 'hooks_by_rank' has the hooks' states that differ from rank 0's.
"""

import torch

from padertrainer import _random, _ranks
from padertrainer._nested import leaves
from padertrainer._tensors import host_copy, is_sharded
from padertrainer._types import Checkpoint, Device
from padertrainer.checkpoint import placement
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.data.position.cursor import for_any_ranks
from padertrainer.data.position.digest import digest
from padertrainer.train.inputs.train_data import warn_of_lost_position

_PER_RANK = ('splits', 'feed', 'random', 'validation', 'provisional', 'summaries')


def gather(parts: Checkpoint, device: torch.device) -> Checkpoint:
    """All ranks must call it, and rank 0 gets the parts of all."""
    shared = {name: state for name, state in parts.items() if name not in _PER_RANK}
    own = {'device': str(device), **{name: parts[name] for name in _PER_RANK}}
    if _ranks.world_size() == 1:
        return {**shared, 'ranks': [own]}
    return {**shared, 'ranks': decode(_ranks.to_first(encode(own, host_copy)))}


def of_this_rank(saved: Checkpoint | None) -> Checkpoint:
    """Return the parts by name. If the number of ranks has changed, only few of a rank's fit."""
    if not saved:
        return {}
    ranks = saved['ranks']
    if len(ranks) == _ranks.world_size():
        return {**saved, **ranks[_ranks.rank()]}
    return {**saved, 'provisional': ranks[0]['provisional']}


def for_a_resume(
    saved: Checkpoint | None, device: torch.device, iteration: int, epoch: int
) -> Checkpoint:
    """Like `of_this_rank`, but fitted to this device and these ranks, and always with 'feed'."""
    parts, size = of_this_rank(saved), _ranks.world_size()
    ranks = parts.pop('ranks', ())
    cursors = [rank['feed']['cursor'] for rank in ranks] if len(ranks) != size else []
    if cursors and (cursor := for_any_ranks(cursors)):
        validation = {uid: x for uid, x in ranks[0]['validation'].items() if 'dealt' in x}
        parts = {**ranks[0], **parts, 'validation': validation}
        parts['feed'] = {**parts['feed'], 'cursor': cursor, 'has_seeded': None, 'divides': True}
        parts = {k: x for k, x in parts.items() if k not in ('random', 'summaries', 'splits')}
    elif len(ranks) != size:
        if iteration > 0 and _ranks.rank() == 0:
            warn_of_lost_position(len(ranks), epoch)
        return {**parts, 'feed': {'cursor': {'passes': max(epoch, 0)}}}
    then = parts.get('device', str(device))
    if then != str(device) and then.startswith(device.type):  # another card of the same kind
        return _random.for_other_device(parts, then, str(device))
    return parts


def add_hook_states(checkpoint: Checkpoint) -> None:
    """Add to rank 0's `checkpoint` the hooks' states that differ from rank 0's, if there are any.

    All ranks must call it.
    """
    own = {uid: encode(state) for uid, state in checkpoint.get('hooks', {}).items()}
    own = {uid: x for uid, x in own.items() if not any(is_sharded(leaf) for _, leaf in leaves(x))}
    digests = {uid: digest(state) for uid, state in own.items()}
    first = _ranks.from_first(digests)
    differing: Checkpoint = {'hooks': {k: x for k, x in own.items() if digests[k] != first.get(k)}}
    placement.note(differing)
    every = _ranks.to_first(encode(differing, host_copy))
    if any(one['hooks'] for one in every) and _ranks.rank() == 0:
        checkpoint['hooks_by_rank'] = every


def with_own_hook_states(encoded: Checkpoint, device: Device) -> Checkpoint:
    """Return `encoded` with this rank's own states of the hooks.

    If the number of ranks has changed, every rank gets the states of rank 0.
    """
    rest = {key: value for key, value in encoded.items() if key != 'hooks_by_rank'}
    if len(every := encoded.get('hooks_by_rank', ())) == _ranks.world_size():
        own = placement.restored(every[_ranks.rank()], device)
        rest['hooks'] = {**rest.get('hooks', {}), **own['hooks']}
    return rest
