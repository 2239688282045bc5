"""Saving each rank's own state of a hook, where it differs between the ranks."""

from padertrainer import _ranks
from padertrainer._nested import leaves
from padertrainer._tensors import host_copy, is_sharded
from padertrainer._types import Checkpoint, Device
from padertrainer.checkpoint import encoding, placement
from padertrainer.data.position.digest import digest


def add(checkpoint: Checkpoint) -> None:
    """Add to rank 0's `checkpoint` the hooks' states that differ from rank 0's, if there are any.

    They go under 'hooks_by_rank'. All ranks must call it.
    """
    own = {uid: encoding.encode(state) for uid, state in checkpoint.get('hooks', {}).items()}
    own = {uid: x for uid, x in own.items() if not any(is_sharded(leaf) for _, leaf in leaves(x))}
    digests = {uid: digest(state) for uid, state in own.items()}
    first = _ranks.from_first(digests)
    differing: Checkpoint = {'hooks': {k: x for k, x in own.items() if digests[k] != first.get(k)}}
    placement.note(differing)
    every = _ranks.to_first(encoding.encode(differing, host_copy))
    if any(one['hooks'] for one in every) and _ranks.rank() == 0:
        checkpoint['hooks_by_rank'] = every


def for_this_rank(encoded: Checkpoint, device: Device) -> Checkpoint:
    """Return `encoded` with this rank's own states of the hooks.

    If the number of ranks has changed, every rank gets the states of rank 0.
    """
    rest = {key: value for key, value in encoded.items() if key != 'hooks_by_rank'}
    if len(every := encoded.get('hooks_by_rank', ())) == _ranks.world_size():
        own = placement.restored(every[_ranks.rank()], device)
        rest['hooks'] = {**rest.get('hooks', {}), **own['hooks']}
    return rest
