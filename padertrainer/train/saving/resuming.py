"""Between the named parts of a run's `State` and a checkpoint's entry 'run'.

The entry has the parts that all ranks share, and under 'ranks' a dict of parts for each rank. A
few parts lie under other keys than their names, where checkpoint format 2 has them.
"""

import torch

from padertrainer import _console, _random, _ranks
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.data.position.cursor import for_any_ranks
from padertrainer.train.core.state import State
from padertrainer.train.inputs.train_data import warn_of_lost_position

_PRE_STEP_KEYS = ('hooks_to_come', 'next_hook', 'called')


def collect(state: State) -> Checkpoint:
    """Return the entry 'run'. All ranks must call it, and rank 0 gets the parts of all."""
    shared, own = state.collect(per_rank=False), state.collect(per_rank=True)
    shared.update(shared.pop('pre_step'))
    shared['tally'] = {
        'totals': shared.pop('totals'),
        'epoch_counts': shared.pop('epoch_counts', True),
    }
    if _ranks.rank() == 0:
        shared.update({name: own.pop(name) for name in ('provisional', 'create_snapshot')})
    if _ranks.world_size() == 1:
        return {**shared, 'ranks': [own]}
    # The copy leaves the device, and the memory behind a view, out of the message.
    own = encode(own, lambda tensor: tensor.to('cpu', copy=True))
    return {**shared, 'ranks': decode(_ranks.to_first(own))}


def parts(saved: Checkpoint | None) -> Checkpoint:
    """Return the parts by name. This rank's are among them if the number of ranks is the same."""
    if not saved:
        return {}
    ranks = saved['ranks']
    own = ranks[_ranks.rank()] if len(ranks) == _ranks.world_size() else {}
    pre_step = {key: saved[key] for key in _PRE_STEP_KEYS if key in saved}
    return {**saved, **saved.get('tally', {}), 'pre_step': pre_step, **own}


def parts_for_a_resume(
    saved: Checkpoint | None, device: torch.device, iteration: int, epoch: int
) -> Checkpoint:
    """Like `parts`, but fitted to this device and this number of ranks, and always with 'feed'."""
    named, size = parts(saved), _ranks.world_size()
    ranks = named.pop('ranks', ())
    cursors = [rank['feed']['cursor'] for rank in ranks] if len(ranks) != size else []
    if cursors and (cursor := for_any_ranks(cursors)):
        data = '' if 'from_ranks' in cursor else 'data goes on at the same batch; the '
        _console.say(
            f'The checkpoint is from {len(ranks)} ranks, not {size}. The {data}'
            "model's random numbers start from the script's seed."
        )
        validation = {uid: x for uid, x in ranks[0]['validation'].items() if 'dealt' in x}
        named = {**ranks[0], **named, 'random': None, 'validation': validation}
        named['feed'] = {**named['feed'], 'cursor': cursor}
    elif len(ranks) != size:
        if iteration > 0 and _ranks.rank() == 0:
            warn_of_lost_position(len(ranks), epoch)
        return {**named, 'feed': {'cursor': {'passes': max(epoch, 0)}}, 'create_snapshot': None}
    then = named.get('device', str(device))
    if then != str(device) and then.startswith(device.type):  # another card of the same kind
        return _random.for_other_device(named, then, str(device))
    return named
