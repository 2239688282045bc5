"""Our names for the arguments and events of Lightning and the Hugging Face Trainer."""

import functools
from collections.abc import Callable
from typing import ParamSpec

P = ParamSpec('P')

_ARGUMENTS = {
    "stop_trigger=(n, 'iteration')": ('max_steps',),
    "stop_trigger=(n, 'epoch')": ('max_epochs', 'num_train_epochs', 'epochs'),
    "stop_trigger=(n, 'hour')": ('max_time',),
    'trainer.register_hook(hook)': ('callbacks', 'hooks', 'logger', 'report_to'),
    "virtual_minibatch_size=n with accumulation='mean'": (
        'gradient_accumulation_steps', 'accumulate_grad_batches',
    ),
    "the optimizer's gradient_clipping": ('gradient_clip_val', 'max_grad_norm'),
    "the optimizer's lr": ('learning_rate', 'lr'),
    'storage_dir': ('output_dir', 'default_root_dir'),
    "summary_trigger=(n, 'iteration')": ('logging_steps', 'log_every_n_steps'),
    "checkpoint_trigger=(n, 'iteration')": ('save_steps',),
    'keep_last': ('save_total_limit',),
    'register_validation_hook(data, trigger=...)': (
        'eval_dataset', 'eval_steps', 'val_check_interval', 'check_val_every_n_epoch',
    ),
    "precision='bf16' or 'fp16'": ('bf16', 'fp16'),
    'train(data, device=...)': ('device', 'devices', 'accelerator'),
}  # fmt: skip
EVENTS = {
    f'on_{stage}{theirs}': f'on_evaluation{ours}'
    for stage in ('validation', 'test', 'predict')
    for end in ('start', 'end')
    for theirs, ours in ((f'_{end}',) * 2, (f'_epoch_{end}', f'_{end}'), (f'_batch_{end}',) * 2)
} | {
    'on_evaluate': 'on_evaluation_end',
    'on_fit_start': 'on_train_start',
    'on_fit_end': 'on_train_end',
}


def refusing_foreign_arguments(init: Callable[P, None]) -> Callable[P, None]:
    """Python's own error would name the argument, but not what to write instead."""

    @functools.wraps(init)
    def checked(*args: P.args, **options: P.kwargs) -> None:
        for ours, theirs in _ARGUMENTS.items():
            for name in options.keys() & set(theirs):
                raise TypeError(f'Trainer has no argument {name}. Use {ours}.')
        init(*args, **options)

    return checked
