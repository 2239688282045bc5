"""A small conditional GAN on scikit-learn's digits, with `manual_step`.

    python egs/gan/train.py [storage_dir] [epochs]
    torchrun --nproc-per-node 2 egs/gan/train.py

TensorBoard shows sample images, and the last ones are saved as samples.png.
"""

import sys

import torch
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import one_hot, softplus
from torch.utils.data import TensorDataset

import padertrainer as pt

NOISE = 16


def mlp(inputs, outputs):
    hidden = [
        nn.Linear(inputs + 10, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
    ]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


class GAN(pt.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = mlp(NOISE, 64), mlp(64, 1)
        self.register_buffer('sample_noise', torch.randn(60, NOISE))

    def forward(self, labels, noise=None):
        noise = torch.randn(len(labels), NOISE, device=labels.device) if noise is None else noise
        return self.generator(torch.cat([noise, one_hot(labels, 10)], 1)).sigmoid()

    def judge(self, images, labels):
        return self.discriminator(torch.cat([images, one_hot(labels, 10)], 1))

    @torch.no_grad()
    def samples(self):
        """Six rows of the digits 0 to 9, as one image."""
        labels = torch.arange(60, device=self.sample_noise.device) % 10
        tiles = nn.functional.pad(self(labels, self.sample_noise).view(6, 10, 8, 8), [1] * 4)
        return tiles.transpose(1, 2).reshape(1, 60, 100).cpu()

    def manual_step(self, trainer, batch):
        real, labels = batch
        fake = self(labels)

        critic_loss = softplus(-self.judge(real, labels)) + softplus(
            self.judge(fake.detach(), labels)
        )
        trainer.backward(critic_loss.mean())
        trainer.apply_gradients('discriminator')

        generator_loss = softplus(-self.judge(fake, labels))
        trainer.backward(generator_loss.mean())
        trainer.apply_gradients('generator')
        self.discriminator.zero_grad()  # it must not learn from the generator's loss

        review = {
            'scalars': {'discriminator': critic_loss.mean(), 'generator': generator_loss.mean()}
        }
        if self.create_snapshot:
            review['images'] = {'samples': self.samples()}
        return review


def main(storage_dir='runs/gan', epochs=150):
    pt.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    data = pt.data.Loader(digits, 64)
    optimizers = {
        name: pt.optimizer.Adam(lr=1e-3, betas=(0.5, 0.999))
        for name in ('generator', 'discriminator')
    }
    trainer = pt.Trainer(
        GAN(),
        storage_dir,
        optimizers,
        summary_trigger=(5, 'epoch'),
        checkpoint_trigger=(25, 'epoch'),
        stop_trigger=(int(epochs), 'epoch'),
        keep_last=1,
    )
    # Give each rank its own noise. All ranks still start from rank 0's weights.
    pt.seed_everything(trainer.rank)
    trainer.test_run(data, data)
    trainer.train(data, resume='auto')
    if trainer.rank != 0:
        return
    path = trainer.storage_dir / 'samples.png'
    picture = trainer.model.samples()[0].repeat_interleave(6, 0).repeat_interleave(6, 1)
    pyplot.imsave(path, picture, cmap='gray_r')
    print(f'Wrote {path}.')


if __name__ == '__main__':
    main(*sys.argv[1:])
