"""The models and data that the benchmarks train."""

import torch
from torch import nn
from torch.nn import functional


class MLP(nn.Sequential):
    """64-64-10 at batch 32."""

    updates = 2000

    def __init__(self):
        super().__init__(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def batch(self):
        return torch.randn(32, 64), torch.randint(10, (32,))

    def loss(self, output, target):
        return functional.cross_entropy(output, target)


class Transformer(nn.Module):
    """A 4-layer encoder of width 256 on 2 x 32 tokens."""

    updates = 40

    def __init__(self, width=256, depth=4, shape=(2, 32)):
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(100, width)
        options = {'nhead': width // 64, 'dim_feedforward': 4 * width, 'batch_first': True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, **options) for _ in range(depth))
        )
        self.output = nn.Linear(width, 100)

    def forward(self, tokens):
        return self.output(self.layers(self.embedding(tokens)))

    def batch(self):
        return torch.randint(100, self.shape), torch.randint(100, self.shape)

    def loss(self, output, target):
        return functional.cross_entropy(output.flatten(0, 1), target.flatten())


class LargeTransformer(Transformer):
    """For a GPU: 6 layers of width 512 on 32 x 256 tokens, in bf16."""

    precision = 'bf16'

    def __init__(self):
        super().__init__(width=512, depth=6, shape=(32, 256))


class BLSTM(nn.Module):
    """A mask estimator with 2 x 256 units on 4 x 100 frames of 257 bins."""

    updates = 30

    def __init__(self):
        super().__init__()
        self.blstm = nn.LSTM(257, 256, bidirectional=True, batch_first=True)
        self.mask = nn.Sequential(nn.Linear(512, 257), nn.Sigmoid())

    def forward(self, spectrum):
        return self.mask(self.blstm(spectrum)[0])

    def batch(self):
        return torch.rand(4, 100, 257), torch.rand(4, 100, 257)

    def loss(self, output, target):
        return functional.mse_loss(output, target)


class Wide(nn.Sequential):
    """Eight square layers with the given megabytes of weights, for checkpoints and memory."""

    def __init__(self, megabytes):
        width = round((megabytes * 1e6 / 4 / 8) ** 0.5)
        super().__init__(*(nn.Linear(width, width) for _ in range(8)))

    def batch(self):
        return torch.randn(2, 16, self[0].in_features).unbind()

    def loss(self, output, target):
        return functional.mse_loss(output, target)


WORKLOADS = {'mlp': MLP, 'transformer': Transformer, 'blstm': BLSTM}


def as_model(library, net):
    """Wrap `net` in the Model class of padertrainer or padertorch."""

    class Model(library.Model):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, batch):
            return self.net(batch[0])

        def review(self, batch, output):
            return {'loss': self.net.loss(output, batch[1])}

    return Model()
