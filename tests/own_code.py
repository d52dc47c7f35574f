"""A user's own file, which the tests of runs name by `_target_`."""

import random

import lightning
import torch
from sklearn.datasets import load_digits
from torch import distributions as D
from torch import nn
from torch.utils.data import DataLoader, random_split

from lvm_lightning.models import EMModule, GradientModule, VAEModule


class Wide(nn.Module):
    def __init__(self, size=2, std=2.0):
        super().__init__()
        self.mean, self.std = nn.Parameter(0.1 * torch.randn(size)), std

    def forward(self):
        return D.Independent(D.Normal(self.mean, self.std), 1)


class Penalized(VAEModule):
    def __init__(self, weight=1.0, **options):
        super().__init__(**options)
        self.weight = weight

    def objective(self, x):
        terms = super().objective(x)
        return terms | {"objective": terms["objective"] - self.weight * self(x).square().mean()}


class Warped(GradientModule):
    """Independent Gaussians, whose means a network shifts."""

    log_likelihood_kind = "exact"
    log_likelihood_measure = "density"
    latent_dim = 1

    def __init__(self, network, **training):
        super().__init__(**training)
        self.network = network
        self.save_hyperparameters()

    def build(self, shape):
        self.center, self.log_std = nn.Buffer(torch.zeros(shape)), nn.Parameter(torch.zeros(shape))

    def initialize(self, rows):
        self.center = rows.nanmean(0)
        self.log_std.copy_(rows.nan_to_num().std(0).add(0.1).log())

    def log_likelihood(self, x):
        mean = self.center + self.network(x.new_ones(len(x), 1)).view(-1, *[1] * self.center.ndim)
        return D.Normal(mean, self.log_std.exp()).log_prob(x).flatten(1).sum(1)

    def objective(self, x):
        return self.log_likelihood(x)

    def embed(self, x):
        return (x - self.center).flatten(1).mean(1, keepdim=True) * self.log_std.mean()

    def sample(self, n):
        return self.center + self.log_std.exp() * torch.randn(n, *self.center.shape)


class Spare(GradientModule):
    """One of its parameters gets no gradient."""

    name = "spare"

    def build(self, shape):
        self.mean, self.unused = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(1))

    def objective(self, x):
        return -(x - self.mean).square().flatten(1).sum(1)


class Release(lightning.pytorch.callbacks.BaseFinetuning):
    """The encoder is frozen in the first epoch."""

    def freeze_before_training(self, module):
        module.encoder.requires_grad_(False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.encoder, optimizer, lr=0.01)


class Diagonal(EMModule):
    """Independent Gaussians, with gaps as the latent variables."""

    log_likelihood_measure = "density"

    def build(self, shape):
        self.mean, self.variance = (nn.Buffer(torch.full(shape, v, dtype=torch.float64)) for v in (0, 1))

    def log_likelihood(self, x):
        return D.Normal(self.mean, self.variance.sqrt(), validate_args=False).log_prob(x).nansum(1)

    def e_step(self, x):
        filled = x.where(~x.isnan(), self.mean)
        moments = filled.sum(0), (filled.square() + x.isnan() * self.variance).sum(0)
        return {"rows": len(x), "moments": moments, "bound": self.log_likelihood(x).sum()}

    def m_step(self, sums):
        first, second = (moment / sums["rows"] for moment in sums["moments"])
        self.mean, self.variance = first, second - first.square()
        return sums["bound"] / sums["rows"]


class Rows(lightning.LightningDataModule):
    """It splits at random, and a hook doubles the rows. A row's first cell tells which it is."""

    def __init__(self, form="tuple", batch_size=32):
        super().__init__()
        self.form, self.batch_size, self.trained_on = form, batch_size, set()

    def setup(self, stage):
        if stage == "fit":
            x = torch.column_stack([torch.arange(200) / 64, torch.randn(200, 2).cumsum(1) + random.random()])
            forms = {"tensor": lambda r: r, "tuple": lambda r: (r, r[1] * 2), "dict": lambda r: {"id": 1, "cells": r}}
            self.parts = random_split(list(map(forms[self.form], x)), [140, 30, 30])
        else:
            self.parts[0] = self.parts[1] = self.parts[2]

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        rows = batch["cells"] if self.form == "dict" else batch[0] if self.form == "tuple" else batch
        if self.trainer.training:
            self.trained_on |= set(rows[:, 0].mul(2).tolist())
        rows *= 2
        return batch

    def train_dataloader(self):
        return DataLoader(self.parts[0], self.batch_size, shuffle=True)

    def val_dataloader(self):
        return [DataLoader(self.parts[1], 16), DataLoader(self.parts[0], 64)]

    def test_dataloader(self):
        return DataLoader(self.parts[2], 16)


def holed_digits():
    digits = load_digits()
    images = torch.tensor(digits.images[:200, None] / 16).float()
    images[::2, :, 2:5, 3:6] = torch.nan
    rows = [{"image": image, "condition": int(label)} for image, label in zip(images, digits.target, strict=False)]
    train, val = random_split(rows, [160, 40])
    return lightning.LightningDataModule.from_datasets(train, val, batch_size=40)


class Counting(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log_dict({"mine/size": float(module.latent_dim), "mine/epoch": float(trainer.current_epoch)})

    def on_fit_end(self, trainer, module):
        if trainer.logger:
            trainer.logger.log_metrics({"mine/at_the_end": 7})


def latent_spread(module, train, held_out):
    return {"spread": module.embed(held_out.rows)[0].std(), "spread_rows": len(held_out.factors)}


class Factored(lightning.LightningDataModule):
    def train_dataloader(self):
        factors = torch.rand(300, 2)
        rows = factors.repeat(1, 2) * torch.tensor([3, 1, 3, 1]) + 0.01 * torch.randn(300, 4)
        return torch.utils.data.DataLoader(
            [{"x": x, "factors": f} for x, f in zip(rows, factors, strict=True)], 64, True
        )

    val_dataloader = train_dataloader
