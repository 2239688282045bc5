"""One pass over `data` with Adam, in each way that is compared.

All but the floor measure the gradient norm, clip at 1e10 and record the loss.
"""

import functools

import torch
from torch.nn.utils import clip_grad_norm_
from workloads import as_model

import padertrainer as pt


def _adam(net, fused):
    return torch.optim.Adam(net.parameters(), fused=fused or None)


def _precision(net):
    return getattr(net, 'precision', 'fp32')


def _forward(net, device):
    """Return the function from a batch on the device to its loss."""

    def forward(inputs, target):
        return net.loss(net(inputs), target)

    return torch.autocast(device, torch.bfloat16)(forward) if _precision(net) == 'bf16' else forward


def by_hand(net, data, device, folder, fused=False):
    optimizer, losses, forward = _adam(net.to(device), fused), [], _forward(net, device)
    for inputs, target in data:
        loss = forward(inputs.to(device), target.to(device))
        loss.backward()
        clip_grad_norm_(net.parameters(), 1e10)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())


def floor(net, data, device, folder):
    optimizer, forward = _adam(net.to(device), fused=True), _forward(net, device)
    for inputs, target in data:
        inputs, target = inputs.to(device, non_blocking=True), target.to(device, non_blocking=True)
        forward(inputs, target).backward()
        optimizer.step()
        optimizer.zero_grad()


def padertrainer(net, data, device, folder, **options):
    options['precision'] = _precision(net)
    pt.Trainer(as_model(pt, net), folder, pt.optimizer.Adam(), **options).train(data, device=device)


def padertorch(net, data, device, folder, fused=False):
    import padertorch

    optimizer = padertorch.optimizer.Adam()
    optimizer.optimizer_kwargs['fused'] = fused or None
    trainer = padertorch.Trainer(as_model(padertorch, net.to(device)), folder, optimizer)
    trainer.train(data, device='cpu' if device == 'cpu' else 0, progress_bar=False)


def lightning(net, data, device, folder, fused=False):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, index):
            loss = net.loss(net(batch[0]), batch[1])
            self.log('loss', loss)
            return loss

        def on_before_optimizer_step(self, optimizer):
            clip_grad_norm_(net.parameters(), 1e10)

        def configure_optimizers(self):
            return _adam(net, fused)

    lightning.Trainer(
        max_epochs=1,
        accelerator=device,
        devices=1,
        precision={'fp32': '32-true', 'bf16': 'bf16-mixed'}[_precision(net)],
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), data)


def ignite(net, data, device, folder, fused=False):
    from ignite.engine import Engine
    from ignite.metrics import Average

    optimizer = _adam(net.to(device), fused)

    def update(engine, batch):
        loss = net.loss(net(batch[0].to(device)), batch[1].to(device))
        loss.backward()
        clip_grad_norm_(net.parameters(), 1e10)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    engine = Engine(update)
    Average().attach(engine, 'loss')
    engine.run(data, max_epochs=1)


def accelerate(net, data, device, folder, fused=False):
    from accelerate import Accelerator

    accelerator, losses = Accelerator(cpu=device == 'cpu'), []
    model, optimizer = accelerator.prepare(net, _adam(net.to(device), fused))
    for inputs, target in data:
        loss = net.loss(model(inputs.to(device)), target.to(device))
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1e10)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())


def transformers(net, data, device, folder, fused=False):
    import transformers

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, inputs, target):
            return {'loss': net.loss(net(inputs), target)}

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({'inputs': inputs, 'target': target} for inputs, target in data)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=len(data),
        per_device_train_batch_size=1,
        max_grad_norm=1e10,
        lr_scheduler_type='constant',
        save_strategy='no',
        report_to=[],
        disable_tqdm=True,
        use_cpu=device == 'cpu',
        dataloader_pin_memory=False,
    )
    transformers.Trainer(
        Module(),
        arguments,
        train_dataset=Batches(),
        data_collator=lambda batches: batches[0],
        optimizers=(_adam(net.to(device), fused), None),
    ).train()


def choose(peers):
    chosen = {'hand-written': by_hand, 'floor': floor, 'padertrainer': padertrainer}
    if peers:
        chosen['hand-written, fused'] = functools.partial(by_hand, fused=True)
    for peer in [padertorch, *([lightning, transformers, ignite, accelerate] if peers else [])]:
        chosen[peer.__name__] = peer
        if peers:
            chosen[f'{peer.__name__}, fused'] = functools.partial(peer, fused=True)
    return chosen
