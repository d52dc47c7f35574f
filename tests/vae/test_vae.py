import copy
import itertools
import math
from functools import partial

import lightning
import pytest
import torch
from scipy import stats
from torch import distributions as D
from torch import nn
from torch.optim.lr_scheduler import ConstantLR, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from lvm_lightning.core.evaluation import evaluate
from lvm_lightning.core.training.fit import fit
from lvm_lightning.data.images import digits
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError
from lvm_lightning.models import VAEModule

# Every image of four binary pixels.
PATTERNS = torch.tensor(list(itertools.product([0.0, 1.0], repeat=4))).view(16, 1, 2, 2)
CYCLE = partial(OneCycleLR, max_lr=0.03)


def fitted(rows, epochs=2, **options):
    module = VAEModule(
        **{
            "hidden": None if "encoder" in options and "decoder" in options else [16],
            "latent_dim": 2,
            "likelihood": "bernoulli",
        }
        | options
    )
    fit(module, Splits("rows", Schema.of_tensor(rows), {"train": Part(rows)}), seed=0, max_epochs=epochs)
    return module


def pattern_model(**options):
    return fitted(
        PATTERNS[[0, 0, 0, 15, 15, 3, 12, 1]].repeat(40, 1, 1, 1), epochs=10, latent_dim=1, lr=0.02, **options
    )


@torch.no_grad()
def by_quadrature(module, x):
    """log p(x) and the ELBO of a model with one latent dimension, by a sum over a grid."""
    z, step = torch.linspace(-60, 60, 24001)[:, None], 0.005
    log_px = D.Bernoulli(logits=module.decoder(z)[:, None]).log_prob(x.flatten(1)).sum(2)
    log_joint = log_px + module.prior().log_prob(z)[:, None]
    mean, std = module.embed(x)
    log_q = D.Normal(mean[:, 0], std[:, 0]).log_prob(z)
    return log_joint.logsumexp(0) + math.log(step), (log_q.exp() * (log_joint - log_q)).sum(0) * step


@pytest.mark.parametrize("prior", ["standard", "mixture", "vamp"])
def test_importance_sampling_matches_quadrature(prior, scores_of):
    module = pattern_model(
        prior=prior,
        **{} if prior == "standard" else {"prior_components": 3},
        eval_samples=50_000,
        importance_samples=10,
    )
    exact, elbo = by_quadrature(module, PATTERNS)
    assert exact.exp().sum().item() == pytest.approx(1, abs=1e-4)
    seen = [0, 15, 3, 12, 1]
    assert module.log_likelihood(PATTERNS[seen]).tolist() == pytest.approx(exact[seen].tolist(), abs=0.03)
    assert scores_of(module, PATTERNS[seen])["elbo"] == pytest.approx(elbo[seen].mean().item(), rel=0.02)


def test_the_laplace_proposal_matches_quadrature_also_from_an_encoder_that_is_off():
    module = pattern_model(eval_samples=2000, proposal="laplace")
    module.encoder[-1].bias.data += torch.tensor([0.5, -0.5])
    rows = PATTERNS[[0, 15, 3, 12, 1]]
    exact, elbo = by_quadrature(module, rows)
    with torch.inference_mode():
        scores = module._row_scores(rows.clone())
    assert scores["log_likelihood"].tolist() == pytest.approx(exact.tolist(), abs=0.1)
    assert scores["elbo"].mean().item() == pytest.approx(elbo.mean().item(), rel=0.05)


def test_it_is_nearly_exact_for_a_linear_decoder_with_correlated_dimensions():
    torch.manual_seed(0)
    rows, decoder = torch.randn(50, 6), nn.Linear(3, 6)
    module = fitted(rows, latent_dim=3, likelihood="auto", decoder=decoder, eval_samples=40)
    block, weight = module.likelihood.blocks[0], decoder.weight.detach().add_(0.5).double()
    covariance = weight @ weight.T + block.location_and_log_scale(torch.zeros(6))[1].detach().mul(2).exp().diag()
    law = D.MultivariateNormal(decoder.bias.detach().double(), covariance)
    exact, errors = law.log_prob(block.observe(rows)) - block.standardizer.unit.log().sum(), {}
    for module.proposal in ("encoder", "laplace"):
        errors[module.proposal] = (module.log_likelihood(rows) - exact).abs().mean()
    assert errors["laplace"] < 0.05 < 0.5 < errors["encoder"]


def test_imputation_corrects_an_encoder_that_is_too_narrow():
    """With a linear decoder, p(gap | the other cell) is a Gaussian conditional."""
    encoder, decoder = nn.Linear(4, 2), nn.Linear(1, 2)
    parts = {"encoder": encoder, "decoder": decoder, "hidden": None}
    module = fitted(torch.randn(50, 2), latent_dim=1, likelihood="auto", parameter_uncertainty=False, **parts)
    units = module.likelihood.blocks[0].standardizer
    module.eval_samples, center, scale = 100_000, units.center, units.unit
    encoder.load_state_dict({"weight": torch.zeros(2, 4), "bias": torch.tensor([0, math.log(0.5**2)])})
    decoder.load_state_dict({"weight": torch.tensor([[0.3], [2]]), "bias": torch.zeros(2)})
    noise = module.likelihood.blocks[0].location_and_log_scale(torch.zeros(2))[1].mul(2).exp().tolist()
    filled, std = module.impute(center + scale * torch.tensor([[0.2, math.nan]]))
    variance = 1 / (1 + 0.3**2 / noise[0])
    assert ((filled - center) / scale)[0, 1].item() == pytest.approx(2 * variance * 0.3 * 0.2 / noise[0], abs=0.03)
    assert (std / scale)[0, 1].item() == pytest.approx(math.sqrt(4 * variance + noise[1]), rel=0.015)


def test_samples_follow_the_likelihood():
    module = pattern_model()
    codes = (module.sample(50_000).flatten(1) @ torch.tensor([8.0, 4, 2, 1])).long()
    torch.testing.assert_close(codes.bincount() / 50_000, by_quadrature(module, PATTERNS)[0].exp(), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 4.0},
        {"free_bits": 3.0},
        {"importance_samples": 5},
        {"warmup_epochs": 99},
        {"prior": "vamp"},
    ],
    ids=str,
)
def test_the_logged_elbo_is_the_true_one_whatever_is_optimized(options):
    module = pattern_model(**options)
    rows = PATTERNS[[0, 15, 3]]
    true_elbo = by_quadrature(module, rows)[1].mean().item()
    terms = module.train().objective(rows.repeat(40_000, 1, 1, 1))
    assert terms["elbo"].item() == pytest.approx(true_elbo, rel=0.01)


def test_each_option_changes_the_objective_as_defined():
    module = pattern_model()
    rows = PATTERNS[[0, 15, 3]].repeat(3000, 1, 1, 1)

    def terms(**settings):
        changed = copy.deepcopy(module).train()
        changed.kl_weight.fill_(settings.pop("beta", 1))
        vars(changed).update(settings)
        return {key: value.item() for key, value in changed.objective(rows).items()}

    weighted, free, unused = terms(beta=4), terms(free_bits=9), terms(free_bits=1e-4)
    assert weighted["objective"] == pytest.approx(weighted["reconstruction"] - 4 * weighted["kl"])
    assert free["objective"] == pytest.approx(free["reconstruction"] - 9)
    assert unused["objective"] == pytest.approx(unused["elbo"])
    exact, elbo = (values.mean().item() for values in by_quadrature(module, rows[:3]))
    assert exact - elbo > 0.02
    assert terms(importance_samples=100)["objective"] == pytest.approx(exact, abs=(exact - elbo) / 3)


def test_warm_up_raises_the_weight_to_beta():
    history = fitted(PATTERNS, epochs=5, warmup_epochs=3, beta=2.0).history
    objective, reconstruction, kl = (torch.tensor(history[f"train/{k}"]) for k in ("objective", "reconstruction", "kl"))
    assert ((reconstruction - objective) / kl).tolist() == pytest.approx([0.5, 1, 1.5, 2, 2], rel=1e-3)


def test_active_units_and_kl_by_dimension():
    splits, module = digits(VAEModule.needs), VAEModule(latent_dim=4, hidden=[32], eval_samples=2)
    fit(module, splits, seed=0, max_epochs=12)
    with torch.no_grad():  # two units now always return the prior
        for index in (2, 3, 6, 7):
            module.encoder[-1].weight[index] = module.encoder[-1].bias[index] = 0
    metrics = evaluate(module, splits).metrics
    kl = D.kl_divergence(D.Normal(*module.embed(splits.train.rows)), D.Normal(0, 1)).mean(0)
    assert metrics["active_units"] == 2
    assert [metrics[f"kl/z{j}"] for j in (1, 2, 3, 4)] == pytest.approx(kl.tolist(), abs=1e-5)


def test_the_training_scores_are_those_of_all_rows_however_lucky_the_sample(monkeypatch):
    """Half of the rows that the sample takes are darkened, towards the likeliest pattern."""
    module, rows = pattern_model(eval_samples=20), torch.rand(3000, 1, 2, 2, generator=torch.manual_seed(0))
    rows[thin(torch.arange(3000), 300)[::2]] *= 0.1
    splits = Splits("rows", module.schema, {"train": Part(rows)})
    monkeypatch.setattr(module, "scored_training_rows", 300)
    metrics, exact = evaluate(module, splits).metrics, module._row_scores(rows)
    assert metrics["train/rows_scored"] == 3000
    for key, values in exact.items():
        error, by_sample = metrics[f"train/{key}_se"], thin(values, 300)
        assert abs(metrics[f"train/{key}"] - values.mean()) < 3 * error < abs(by_sample.mean() - values.mean())
        assert values.std() / 3000**0.5 < error < by_sample.std() / 300**0.5
    monkeypatch.setattr(module, "scored_training_rows", 3000)
    assert evaluate(module, splits).metrics["train/elbo_se"] == pytest.approx(stats.sem(exact["elbo"]))


@pytest.mark.parametrize(
    ("scheduler", "epochs", "converges"),
    [(CYCLE, 12, True), (CYCLE, 3, False), (ConstantLR, 12, False)],
)
def test_a_schedule_that_ends_near_zero_on_a_level_curve_has_converged(scheduler, epochs, converges):
    rows = Part(PATTERNS[[0, 0, 0, 15, 15, 3, 12, 1]].repeat(8, 1, 1, 1))
    module = VAEModule(hidden=[8], scheduler=scheduler, patience=None)
    fit(module, Splits("rows", Schema((1, 2, 2)), {"train": rows, "val": rows}), seed=0, max_epochs=epochs)
    assert module.converged == converges


def test_scoring_holds_a_bounded_number_of_draws():
    module, largest = fitted(torch.rand(8, 1, 28, 28), eval_samples=5000), []
    module.decoder.register_forward_hook(lambda _, inputs, output: largest.append(output.numel()))
    module.log_likelihood(torch.rand(10, 1, 28, 28))
    assert sum(largest) == 10 * 5000 * 784 and max(largest) <= 2**20


@pytest.mark.parametrize("network", ["mlp", "conv"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"likelihood": "bernoulli"},
        {"likelihood": "censored", "variance": "decoder"},
        {"likelihood": "gaussian"},
        {"likelihood": "gaussian", "variance": "decoder"},
    ],
)
def test_colour_images_train_with_each_likelihood(network, options, scores_of):
    images = (torch.rand(64, 3, 1, 1) * 200 + torch.rand(64, 3, 9, 11) * 50).to(torch.uint8)
    module = fitted(images, epochs=16, network=network, eval_samples=4, **{"likelihood": "auto"} | options)
    assert module.history["train/elbo"][-1] > module.history["train/elbo"][0]
    assert module.sample(3).shape == module.reconstruct(images[:3]).shape == (3, 3, 9, 11)
    scores = scores_of(module, images)
    if not options:
        assert scores["bits_per_dim"] == pytest.approx(-scores["log_likelihood"] / (297 * math.log(2)))
        assert scores["bits_per_dim"] < 8


class PairEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_var = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, images):
        return self.mean(images.flatten(1)), self.log_var(images.flatten(1))


def own_networks():
    return {"encoder": PairEncoder(), "decoder": nn.Sequential(nn.Linear(2, 4), nn.Unflatten(1, (1, 2, 2)))}


def test_own_networks_are_trained_and_passed_again_on_loading(tmp_path):
    networks = own_networks()
    before = networks["encoder"].mean.weight.clone()
    module = fitted(PATTERNS, **networks)
    assert not torch.equal(networks["encoder"].mean.weight, before)
    module.save(tmp_path / "own.ckpt")
    assert b"PairEncoder" not in (tmp_path / "own.ckpt").read_bytes()
    with pytest.raises(InputError, match=r"encoder=\.\.\., decoder=\.\.\."):
        VAEModule.load_from_checkpoint(tmp_path / "own.ckpt")
    loaded = VAEModule.load_from_checkpoint(tmp_path / "own.ckpt", **own_networks())
    assert torch.equal(loaded.log_likelihood(PATTERNS), module.log_likelihood(PATTERNS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": PairEncoder(), "latent_dim": 3}, "gives 4 values a row, and latent_dim=3 needs 6"),
        ({"decoder": nn.Linear(2, 5)}, "gives 5 values a row; the likelihood needs 4"),
        ({"latent_dim": 0}, "latent_dim cannot be 0"),
        ({"prior": "flows"}, "'flow' or 'conditional'"),
        ({"lr": float("nan")}, "lr cannot be nan"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        fitted(PATTERNS, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trainer_options",
    [{}, {"precision": "bf16-mixed", "gradient_clip_val": 5}, {"precision": "64-true"}],
    ids=str,
)
def test_a_users_own_trainer_and_dataloader(tmp_path, trainer_options):
    loader = DataLoader(TensorDataset(PATTERNS[[0, 15]].repeat(32, 1, 1, 1), torch.zeros(64)), batch_size=8)
    module = VAEModule(hidden=[8], lr=0.03, likelihood="bernoulli")
    trainer = lightning.Trainer(max_epochs=8, default_root_dir=tmp_path, accelerator="cpu", **trainer_options)
    trainer.fit(module, loader, loader)
    score = trainer.test(module, loader, verbose=False)[0]["test/log_likelihood"]
    assert score > 4 * math.log(0.5) + 0.5  # independent pixels reach 4 log(1/2)
    assert "val/elbo" in trainer.validate(module, loader, verbose=False)[0]
    assert VAEModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).schema == module.schema
