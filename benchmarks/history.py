"""How costs grow with a run's past and with a model's size, and the cost of an evaluation."""

import argparse
import gc
import statistics
import tempfile
import time
import tracemalloc

import torch
from loader import FirstUpdate
from update import quietly
from workloads import MLP, as_model

import padertrainer as pt


def trainer_for(model, folder, stop, **options):
    return pt.Trainer(
        model, folder, pt.optimizer.Adam(), stop_trigger=(stop, 'iteration'), **options
    )


def resume_ratio(many, rounds):
    """The time to the first update with `many` kept checkpoints, over that with 5."""

    def train(folder, stop, period):
        options = {'checkpoint_trigger': (period, 'iteration')}
        trainer = trainer_for(as_model(pt, MLP()), folder, stop, **options)
        trainer.register_hook(first := FirstUpdate())
        start = time.perf_counter()
        trainer.train(data, resume='auto')
        return first.time - start

    data = [MLP().batch()] * 10
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        train(short, 4, 1)
        train(long, many - 1, 1)
        return statistics.median(
            train(long, many + index, 10**6) / train(short, 5 + index, 10**6)
            for index in range(rounds)
        )


def tensors_ratio(few, rounds):
    """The CPU time of a resume with ten times as many tensors as `few`, over that with `few`."""

    class Layers(pt.Model):
        def __init__(self, tensors):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(tensors // 2))

        def forward(self, example):
            return sum(parameter.sum() for parameter in self.parameters())

        def review(self, example, output):
            return {'loss': output}

    class Resumed(Exception):
        """Ends a run before its first update, so that each round loads the same checkpoint."""

    class Stopwatch(pt.train.hooks.Hook):
        def pre_step(self, trainer):
            raise Resumed(time.process_time())

    def seconds(folder, tensors):
        trainer = trainer_for(Layers(tensors), folder, 2)
        trainer.register_hook(Stopwatch())
        gc.collect()
        start = time.process_time()
        try:
            trainer.train([1.0] * 2, resume=True)
        except Resumed as resumed:
            return resumed.args[0] - start

    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        trainer_for(Layers(few), small, 1).train([1.0] * 2)
        trainer_for(Layers(10 * few), large, 1).train([1.0] * 2)
        return statistics.median(
            seconds(large, 10 * few) / seconds(small, few) for _ in range(rounds)
        )


def peak_of_an_interval(updates):
    """Return the most bytes that Python holds at once while an interval collects a large scalar."""

    class Model(pt.Model):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4000))

        def forward(self, example):
            return self.weight * example

        def review(self, example, output):
            return {'loss': output.mean(), 'scalars': {'frames': output}}

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(Model(), folder, updates)
        tracemalloc.start()
        trainer.train([1.0] * updates)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def evaluation_ratio(count, rounds):
    """`evaluate` over loops that sum `loss.item()`: of the bare net, and of the same Model."""
    net = MLP()
    data = [net.batch()] * count

    def by_hand():
        total = 0.0
        with torch.no_grad():
            for inputs, target in data:
                total += net.loss(net(inputs), target).item()

    def with_the_model():
        total = 0.0
        with torch.no_grad():
            for batch in data:
                total += model.review(batch, model(batch))['loss'].item()

    def seconds(function):
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    model = as_model(pt, net)
    trainer = trainer_for(model, 'unused', 1)
    return [
        statistics.median(
            seconds(lambda: trainer.evaluate(data)) / seconds(loop) for _ in range(rounds)
        )
        for loop in (by_hand, with_the_model)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--scale', type=float, default=1, help='times the usual sizes')
    options = parser.parse_args()
    torch.set_num_threads(1)
    many, updates, examples = (round(size * options.scale) for size in (500, 100, 2000))
    with quietly():
        resume = resume_ratio(many, rounds=5)
        tensors = tensors_ratio(many, rounds=3)
        peak_of_an_interval(1)  # The first summary imports modules, which must not count.
        memory = peak_of_an_interval(10 * updates) / peak_of_an_interval(updates)
        evaluation = evaluation_ratio(examples, rounds=45)
    print(f'Time to the first update with {many} kept checkpoints over 5: {resume:.2f}')
    print(f'CPU time of a resume with {10 * many} tensors over {many}: {tensors:.2f}')
    print(f'Peak memory with {10 * updates} updates in an interval over {updates}: {memory:.2f}')
    print('evaluate over a loop on the bare net: {:.2f}; on the Model: {:.2f}'.format(*evaluation))


if __name__ == '__main__':
    main()
