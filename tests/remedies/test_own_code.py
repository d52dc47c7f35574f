"""The remedies of messages about a user's own networks, likelihoods, loaders and Trainer."""

from functools import partial

import lightning
import numpy as np
import torch
from torch import distributions as D
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lvm_lightning import VAE, GPRegressor, load
from lvm_lightning.functional import gp_log_marginal_likelihood, kalman_log_likelihood
from lvm_lightning.models import (
    BayesianLinearModule,
    DPMixtureModule,
    FactorAnalysisModule,
    GPModule,
    GradientModule,
    KNNModule,
    PPCAModule,
    StateSpaceModule,
    VAEModule,
)

from .following import rows
from .samples import IMAGES, MIXED, TABLE, N, Y, fit, fitted, with_cell

X = torch.tensor(TABLE.to_numpy(), dtype=torch.float32)
TARGETS, CLASSES, ONE = torch.tensor(Y.to_numpy()), torch.arange(N) % 2, torch.ones(1, 1)
CONDITIONAL = [{"x": X, "condition": CLASSES}]
SGD = partial(torch.optim.SGD, lr=0.01)
ONE_CYCLE = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.01)
vae = partial(fit, VAE)
ppca = partial(PPCAModule, latent_dim=1, parameter_uncertainty=False)
small_vae = partial(VAEModule, latent_dim=1, hidden=[4])


class Giving(nn.Module):
    """A part whose output is `make` of its input, or of a linear layer's outputs."""

    def __init__(self, make, *sizes, **attributes):
        super().__init__()
        self.make, self.layer = make, nn.LazyLinear(*sizes) if sizes else None
        vars(self).update(attributes)

    def forward(self, *inputs):
        return self.make(self.layer(inputs[0])) if self.layer else self.make(*inputs)


class Adapting(nn.Module):
    def __init__(self, has_buffer):
        super().__init__()
        if has_buffer:
            self.center = nn.Buffer(torch.zeros(()))

    def adapt(self, rows):
        self.center = rows.nanmean()

    def forward(self, output):
        return normal(output + self.center)


class Conditioned(nn.Linear):
    def forward(self, z, condition):
        return super().forward(torch.cat([z, condition], 1))


class Own(GradientModule):
    def __init__(self, objective=lambda cells: cells.nansum(1), has_parameters=True):
        super().__init__()
        self.of_cells = objective
        self.mean = nn.Parameter(torch.zeros(4)) if has_parameters else 0

    def objective(self, x):
        return self.of_cells(-(x - self.mean).square())


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def normal(mean):
    return D.Independent(D.Normal(mean, 1), 1)


def trained(module, batches, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    loader = batches if isinstance(batches, DataLoader) else DataLoader(batches, batch_size=None)
    lightning.Trainer(accelerator="cpu", **quiet | {"max_epochs": 1} | options).fit(module := module(), loader)
    return module


def train(module, batches=(X,), **options):
    return partial(trained, module=module, batches=batches, **options)


def reloaded(**parts):
    vae(decoder=nn.Sequential(nn.Linear(1, 4), nn.ELU()))().save("own.ckpt")
    return load("own.ckpt", **parts)


def with_other_options(**options):
    fitted("ppca").save("stored.ckpt")
    return PPCAModule.load_from_checkpoint("stored.ckpt", **options)


STUDENT = Giving(lambda mean: D.Independent(D.StudentT(3, mean), 1), 1)
JOINT = Giving(lambda mean: D.MultivariateNormal(mean, torch.eye(4)))


@rows(
    (
        vae(prior=Giving(lambda: D.Normal(torch.zeros(1), 1))),
        r"such as Independent\(Normal\(torch.zeros\(1\), 1\), 1\)",
        {"prior": Giving(lambda: normal(torch.zeros(1)))},
    ),
    (
        vae(likelihood=Giving(lambda mean: D.Normal(mean, 1))),
        r"such as Independent\(Normal\(mean, std\), 1\)",
        {"likelihood": Giving(normal)},
    ),
    (
        vae(likelihood=Giving(lambda output: normal(output.view(len(output), 5, 4).sum(1)))),
        "give it their number as `n_outputs`",
        {"likelihood": Giving(lambda output: normal(output.view(len(output), 5, 4).sum(1)), n_outputs=20)},
    ),
    (
        vae(MIXED.assign(kind=list("xyz") * (N // 3)), likelihood=Giving(normal)),
        "leave those columns out, or use (likelihood=auto)",
        {"X": TABLE},
        r"\1",
    ),
    (
        vae(with_cell(TABLE, "a", np.nan), likelihood=JOINT),
        r"Return Independent\(.*\), or give complete rows",
        {"likelihood": Giving(normal)},
        {"X": TABLE},
    ),
    (
        vae(likelihood=Giving(lambda output: D.Independent(D.Exponential(output.exp()), 1))),
        "correct it, or use another likelihood",
        {"X": TABLE.abs()},
        {"likelihood": Giving(normal)},
    ),
    (vae(1000 * TABLE, likelihood=Giving(normal)), r"give it a method adapt\(rows\)", {"likelihood": Adapting(True)}),
    (vae(likelihood=Adapting(False)), "Create it in __init__ as a buffer", {"likelihood": Adapting(True)}),
    (vae(decoder=nn.Linear(3, 4)), r"must take the shape \(n, 1\)", {"decoder": nn.Linear(1, 4)}),
    (vae(decoder=nn.Linear(1, 3)), "the likelihood needs 4", {"decoder": nn.Linear(1, 4)}),
    (
        vae(condition="d", decoder=nn.Linear(1, 3)),
        r"take the coded condition, \(n, 1\), as a second argument",
        {"decoder": Conditioned(2, 3)},
    ),
    (vae(encoder=nn.LazyLinear(3)), "needs 2: the means, then the log variances", {"encoder": nn.LazyLinear(2)}),
    (
        vae(encoder=Giving(lambda mean: D.Normal(mean, 1), 1)),
        r"as Independent\(Normal\(mean, std\), 1\) has",
        {"encoder": Giving(normal, 1)},
    ),
    (
        vae(encoder=Giving(normal, 1), prior=Giving(lambda: D.Independent(D.Exponential(torch.ones(1)), 1))),
        "give the encoder a distribution on the prior's support",
        {"encoder": Giving(lambda mean: D.Independent(D.LogNormal(mean, 1), 1), 1)},
    ),
    (
        vae(encoder=Giving(lambda mean: "mean", 1)),
        r"a distribution, or \(means, log variances\)",
        {"encoder": Giving(lambda mean: (mean, mean), 1)},
    ),
    (
        vae(scheduler=lambda optimizer: None),
        "must give a torch scheduler",
        {"scheduler": partial(ONE_CYCLE, total_steps=9)},
    ),
    (vae(encoder=STUDENT, prior="vamp", prior_components=2), "use (prior=mixture)", r"\1"),
    (vae(encoder=STUDENT, proposal="laplace"), "(proposal)=laplace needs .*; leave it out", r"-\1"),
    (
        vae(
            IMAGES,
            network="conv",
            likelihood=Giving(
                lambda output: D.Independent(D.Normal(output[:, :16].view(-1, 1, 4, 4), 1), 3), n_outputs=17
            ),
        ),
        "cannot give the likelihood's 17 values; use (network=mlp)",
        r"\1",
    ),
    (vae(optimizer=lambda parameters: None), r"as functools.partial\(torch.optim.SGD, lr=0.01\)", {"optimizer": SGD}),
    (
        fit(GPRegressor, y=Y, network=nn.Linear(3, 2)),
        r"cannot take inputs of shape \(rows, 4\)",
        {"network": nn.Linear(4, 2)},
    ),
    (
        fit(GPRegressor, np.where(np.eye(4), np.nan, IMAGES / 255), y=Y[:12], network=[2]),
        r"has holes \(NaN\); fill them",
        {"X": IMAGES / 255},
    ),
    (
        partial(reloaded),
        r"In Python, pass decoder=\.\.\. again",
        {"decoder": nn.Sequential(nn.Linear(1, 4), nn.ELU())},
    ),
    (
        partial(reloaded, decoder=nn.Sequential(nn.Linear(1, 4), nn.ReLU())),
        "Give it the code and the arguments that it had then",
        {"decoder": nn.Sequential(nn.Linear(1, 4), nn.ELU())},
    ),
)
def test_own_parts(follow, row):
    follow(row)


@rows(
    (train(ppca, [{"u": X, "v": X}]), "call the one that holds the rows 'x'", {"batches": [{"x": X, "v": X}]}),
    (
        train(ppca, [("rows", X)]),
        "Give a tensor, a tuple that starts with one, or a dictionary",
        {"batches": [X]},
        {"batches": [(X, "rows")]},
        {"batches": [{"rows": X}]},
    ),
    (train(ppca, [X[:, 0]]), r"give \(rows, columns\)", {"batches": [X]}),
    (
        train(ppca, [X.where(X < 2, torch.inf)]),
        "infinite.*; correct it",
        {"batches": [X]},
    ),
    (
        train(small_vae, [X.where(X < 2, torch.inf)]),
        "or make it NaN to treat it as missing",
        {"batches": [X.where(X < 2, torch.nan)]},
    ),
    (
        train(ppca, [X.index_fill(1, torch.tensor(0), torch.nan)]),
        "has no value in the training rows; leave it out",
        {"batches": [X[:, 1:]]},
    ),
    (train(partial(small_vae, likelihood="poisson")), "give raw counts, or use likelihood=auto", {"module": small_vae}),
    (train(BayesianLinearModule, [X[:, :1]]), r"needs batches of \(inputs, targets\)", {"batches": [(X, TARGETS)]}),
    (train(BayesianLinearModule, [(X, TARGETS[:5])]), "with one target for each row", {"batches": [(X, TARGETS)]}),
    (
        train(partial(GPModule, likelihood="poisson", max_iter=1), [(X, TARGETS)]),
        "to be a count .*; correct it",
        {"batches": [(X, CLASSES)]},
    ),
    (train(small_vae, [{"x": X, "condition": "low"}]), "must be a tensor of numbers", {"batches": CONDITIONAL}),
    (train(KNNModule, [(X, TARGETS)]), "must be the classes' numbers", {"batches": [(X, CLASSES)]}),
    (
        train(partial(StateSpaceModule, structure="local_level", max_iter=1), DataLoader(X[:, :1], N, shuffle=True)),
        "give it shuffle=False",
        {"batches": DataLoader(X[:, :1], N, shuffle=False)},
    ),
    (
        train(partial(small_vae, scheduler=ONE_CYCLE), max_epochs=-1, max_time={"seconds": 0}),
        "set max_steps, or give it total_steps",
        "max_steps=2",
        {"module": partial(small_vae, scheduler=partial(ONE_CYCLE, total_steps=9))},
    ),
    (
        lambda: trained(small_vae, CONDITIONAL).log_likelihood(X, condition=CLASSES + 5),
        "must be a category's position, 0 to 1",
        lambda: trained(small_vae, CONDITIONAL).log_likelihood(X, condition=CLASSES),
    ),
    (
        train(ppca, DataLoader(Stream(iter([X])), None)),
        "make its data set start again in __iter__",
        {"batches": DataLoader(Stream([X]), None)},
    ),
    (
        train(
            partial(FactorAnalysisModule, pattern={"f": ["x0", "x1", "x2"]}, max_iter=2, parameter_uncertainty=False)
        ),
        "add them, or leave those columns out",
        {"batches": [X[:, :3]]},
    ),
    (
        train(partial(GPModule, max_iter=1), [(X, torch.stack([TARGETS, torch.nan * TARGETS], 1))]),
        "The target .* has no value in the training rows; leave it out",
        {"batches": [(X, TARGETS)]},
    ),
    (
        train(partial(DPMixtureModule, max_iter=1), [X.where(X < 2, torch.inf)]),
        "A cell is infinite; correct it, or make it NaN",
        {"batches": [X.where(X < 2, torch.nan)]},
    ),
    (
        lambda: trained(small_vae, CONDITIONAL).log_likelihood(X, condition=CLASSES[:5]),
        r"it must be \(24, 1\), or one line",
        lambda: trained(small_vae, CONDITIONAL).log_likelihood(X, condition=CLASSES[:1]),
    ),
    (partial(lambda **given: fitted("vae").module_.sample(1, **given), condition=0), "leave (condition) out", r"-\1"),
    (train(partial(Own, has_parameters=False)), "create them in __init__", {"module": Own}),
    (train(partial(Own, lambda cells: cells)), "sum it to one value a row", {"module": Own}),
    (
        train(partial(Own, lambda cells: {"fit": cells.sum(1)})),
        "a dictionary with one as 'objective'",
        {"module": partial(Own, lambda cells: {"objective": cells.sum(1)})},
    ),
    (
        lambda: trained(small_vae, CONDITIONAL).log_likelihood(X),
        "give condition=",
        lambda: trained(small_vae, CONDITIONAL).log_likelihood(X, condition=CLASSES),
    ),
    (
        lambda: PPCAModule().load_state_dict({}),
        "fit it first, or use load_from_checkpoint",
        with_other_options,
    ),
    (
        partial(with_other_options, latent_dim=2),
        "to change it, fit again",
        train(partial(ppca, latent_dim=2)),
    ),
)
def test_own_trainer(follow, row):
    follow(row)


kalman = partial(
    kalman_log_likelihood,
    x=X[:, :1],
    transition_matrix=ONE,
    transition_covariance=ONE,
    observation_matrix=ONE,
    observation_covariance=ONE,
)


@rows(
    (
        partial(gp_log_marginal_likelihood, torch.ones(N, N), TARGETS, noise_variance=0.0),
        "or raise (noise_variance)",
        r"\1=0.1",
    ),
    (
        partial(gp_log_marginal_likelihood, torch.eye(N), y=X.where(X < 2, torch.nan), noise_variance=0.1),
        "call this once for each target",
        {"y": X.where(X < 2, torch.nan)[:, 0]},
    ),
    (
        partial(kalman, x=X[:, 0]),
        r"give \(steps, columns\) or \(series, steps, columns\)",
        kalman,
        {"x": X.T[..., None]},
    ),
    (partial(kalman, observation_covariance=0 * ONE), "keep its variances above 0", kalman),
    (partial(kalman, transition_covariance=-ONE), "from a logarithm", {"transition_covariance": (-ONE).exp()}),
    (partial(kalman, observation_matrix=torch.ones(2, 1)), r"it must be \(1, 1\)", kalman),
)
def test_differentiable_functions(follow, row):
    follow(row)
