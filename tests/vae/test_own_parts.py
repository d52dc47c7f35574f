"""A user's own prior, likelihood and posterior in a VAE."""

import copy
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

from lvm_lightning import VAE, load
from lvm_lightning.core.numerics import noise
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.save_last import SaveLast
from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.models import AmortizedFactorAnalysisModule, VAEModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GENERATOR = torch.Generator().manual_seed(0)
TABLE = torch.randn(80, 1, generator=GENERATOR) * torch.tensor([1.0, -2, 0.5]) + torch.randn(80, 3, generator=GENERATOR)
GAPPY = TABLE.masked_fill(torch.rand(80, 3, generator=GENERATOR) < 0.2, math.nan)
IMAGES = torch.randint(256, (40, 1, 3, 4), generator=GENERATOR, dtype=torch.uint8)
COUNTS = torch.poisson(TABLE.abs() * 3, generator=GENERATOR)


class Own(nn.Module):
    """A part made of a function and the tensors that it needs."""

    def __init__(self, function, **weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterDict({k: v.detach().clone() for k, v in weights.items()})

    def forward(self, *inputs):
        return self.function(*inputs, **self.weights)


def fitted(rows=TABLE, columns=None, module=None, settings=None, **options):
    hidden = None if options.keys() >= {"encoder", "decoder"} else [8]
    module = module or VAEModule(**{"latent_dim": 2, "hidden": hidden, "eval_samples": 20} | options)
    schema = Schema.of_tensor(rows) if columns is None else replace(Schema.of_tensor(rows), columns=columns)
    fit(module, Splits("rows", schema, {"train": Part(rows)}), **{"seed": 0, "max_epochs": 2} | (settings or {}))
    return module


def normal(mean, std, axes=1):
    return D.Independent(D.Normal(mean, std), axes)


def mixture(logits, mean, log_var):
    return D.MixtureSameFamily(D.Categorical(logits=logits), normal(mean, (log_var / 2).exp()))


def assert_same_bound(built_in, own, rows):
    for method in ("elbo", "log_likelihood"):
        torch.testing.assert_close(getattr(own, method)(rows), getattr(built_in, method)(rows), atol=2e-4, rtol=1e-5)
    gradients = [torch.autograd.grad(m.elbo(rows).sum(), m.encoder[-1].weight) for m in (own, built_in)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["standard", "mixture", "vamp"])
def test_a_built_in_prior_written_as_a_users_part_gives_the_same_bound(name):
    built_in = fitted(GAPPY, prior=name, **{} if name == "standard" else {"prior_components": 3})
    own = copy.deepcopy(built_in)

    def vamp(pseudo_inputs):
        return mixture(torch.zeros(3), *own.encoder(pseudo_inputs).chunk(2, 1))

    functions = {"standard": lambda: normal(torch.zeros(2), 1), "mixture": mixture, "vamp": vamp}
    own.prior = Own(functions[name], **dict(built_in.prior.named_parameters()))
    assert_same_bound(built_in, own, GAPPY)


class Levels(D.Distribution):
    """A logistic cut into 256 levels."""

    def __init__(self, decoded):
        super().__init__(decoded.shape[:1], torch.Size([12]), validate_args=False)
        self.location, self.log_scale = decoded.double().chunk(2, 1)

    def log_prob(self, x):
        above, below = (((x.double() + d / 510 - self.location) / self.log_scale.exp()).sigmoid() for d in (1, -1))
        return (above.where(x < 1, 1) - below.where(x > 0, 0)).log().sum(1).float()


def floor(raw):
    return raw.exp() + 1e-3


def on_the_same_draws(monkeypatch):
    """A row's draws follow from its values as the likelihood scores them, which for a table are in other units."""
    for file in ("autoencoder", "importance"):
        monkeypatch.setattr(f"lvm_lightning.vae.{file}.row_keys", lambda x: torch.arange(len(x)))


IMAGE_LIKELIHOODS = {
    "bernoulli": ({"likelihood": "bernoulli"}, lambda out: D.Independent(D.Bernoulli(logits=out.view(-1, 1, 3, 4)), 3)),
    "discretized": ({"likelihood": "discretized"}, Levels),
    "gaussian": ({"likelihood": "gaussian"}, lambda out, raw_log_std: normal(out, floor(raw_log_std))),
    "gaussian by pixel": (
        {"likelihood": "gaussian", "variance": "decoder"},
        lambda out: normal(out[:, :12], floor(out[:, 12:])),
    ),
}


@pytest.mark.parametrize("name", IMAGE_LIKELIHOODS)
def test_so_does_a_likelihood_of_images(name):
    options, function = IMAGE_LIKELIHOODS[name]
    own = copy.deepcopy(built_in := fitted(IMAGES, **options))
    own.likelihood = Own(function, **dict(built_in.likelihood.named_parameters()))
    assert_same_bound(built_in, own, IMAGES)
    assert name == "discretized" or own._measure() == built_in._measure()


@pytest.mark.parametrize("kind", ["real", "count", "categorical"])
def test_so_does_a_likelihood_of_columns_with_gaps_and_it_imputes_alike(kind, monkeypatch):
    on_the_same_draws(monkeypatch)
    rows = {"real": 5 + 3 * TABLE, "count": COUNTS, "categorical": COUNTS % 3}[kind].where(~GAPPY.isnan(), math.nan)
    columns = tuple(Column(f"x{j}", kind, 4.0, 2.0 + j, ("a", "b", "c") * (kind == "categorical")) for j in range(3))
    own, unit = copy.deepcopy(built_in := fitted(rows, columns)), torch.tensor([2.0, 3, 4])
    functions = {
        "real": lambda out, raw_log_std: D.Normal(4 + unit * out, unit * floor(raw_log_std)),
        "count": lambda out, log_shape: D.NegativeBinomial(log_shape.exp(), logits=out - log_shape),
        "categorical": lambda out: D.Categorical(logits=out.view(-1, 3, 3)),
    }
    weights = dict(built_in.likelihood.blocks[0].named_parameters())
    own.likelihood = Own(lambda *out, **weights: D.Independent(functions[kind](*out, **weights), 1), **weights)
    assert_same_bound(built_in, own, rows)
    torch.testing.assert_close(own.impute(rows), built_in.impute(rows), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(own.reconstruct(rows).double().round(), built_in.reconstruct(rows).round())


def test_an_encoder_may_return_its_gaussian_and_trains_alike():
    def gaussian(x, weight):
        mean, log_var = F.linear(x, weight).chunk(2, 1)
        return normal(mean, (log_var / 2).exp())

    weight = 0.1 * torch.randn(4, 6)
    first, second = (fitted(GAPPY, encoder=Own(f, weight=weight)) for f in (F.linear, gaussian))
    assert second.history["train/elbo"] == pytest.approx(first.history["train/elbo"], rel=1e-5)


class Cubic(D.Transform):
    """It has no inverse, as a planar flow has none."""

    domain = codomain = D.constraints.real
    bijective, sign = True, 1

    def _call(self, z):
        return z + 0.02 * z**3

    def log_abs_det_jacobian(self, before, after):
        return torch.log1p(0.06 * before**2)


def encoder_of(kind):
    def posterior(x, weight):
        mean, raw = F.linear(x, weight).chunk(2, 1)
        std = 0.7 + raw.sigmoid()
        return {
            "laplace": lambda: D.Independent(D.Laplace(mean, std), 1),
            "full": lambda: D.MultivariateNormal(mean, scale_tril=std.diag_embed()),
            "flow": lambda: D.TransformedDistribution(normal(mean, std), [D.AffineTransform(0.1, 1.2)]),
            "one-way flow": lambda: D.TransformedDistribution(normal(mean, std), [Cubic(cache_size=1)]),
        }[kind]()

    return Own(posterior, weight=torch.zeros(2, 6))


def student(out, log_scale, df=4.0):
    return D.Independent(D.StudentT(df, out, log_scale.exp()), 1)


def student_part():
    return Own(student, log_scale=torch.zeros(3))


@pytest.mark.parametrize("kind", ["laplace", "full", "flow", "one-way flow"])
def test_own_parts_together_match_quadrature_with_gaps(kind):
    prior = Own(lambda log_scale: D.Independent(D.StudentT(8, 0, log_scale.exp()), 1), log_scale=torch.zeros(1))
    parts = {"prior": prior, "likelihood": student_part(), "encoder": encoder_of(kind)}
    module = fitted(GAPPY, latent_dim=None, eval_samples=40_000, lr=0.03, settings={"max_epochs": 5}, **parts)
    rows, z = GAPPY[:8], torch.linspace(-25, 25, 5001)[:, None]
    assert prior.weights["log_scale"] != 0 and rows.isnan().any()
    assert any("no inverse" in note for note in module.notes) == (kind == "one-way flow")
    with torch.no_grad():
        cells = module.observation(z).base_dist
        log_px = cells.log_prob(rows.nan_to_num()[:, None]).masked_fill(rows.isnan()[:, None], 0).sum(2)
        log_joint = log_px + prior().log_prob(z)
        assert module.log_likelihood(rows).tolist() == pytest.approx(
            (log_joint.logsumexp(1) - math.log(100)).tolist(), abs=0.03
        )
        torch.testing.assert_close(
            module.impute(rows)[0].float(),
            rows.where(~rows.isnan(), log_joint.softmax(1) @ cells.mean),
            atol=0.05,
            rtol=0,
        )
        if kind != "one-way flow":
            log_q = module.posterior(rows).log_prob(z[:, None]).T
            elbo, mean = (log_q.exp() * (log_joint - log_q)).sum(1) / 100, log_q.exp() @ z / 100
            torch.testing.assert_close(module.elbo(rows), elbo, atol=0.05, rtol=0)
            torch.testing.assert_close(module.embed(rows)[0], mean, atol=0.01, rtol=0)
    assert module.log_likelihood(rows).equal(module.log_likelihood(rows))
    if kind != "laplace":
        assert module.log_likelihood(rows[3:4]).item() == pytest.approx(module.log_likelihood(rows)[3].item(), abs=1e-4)


def test_own_parts_combine_with_a_condition_holes_and_clusters(tmp_path):
    def parts():
        return {
            "encoder": Own(lambda x, c, weight: torch.cat([x.flatten(1), c], 1) @ weight, weight=torch.zeros(14, 2)),
            "decoder": Own(lambda z, c, weight: torch.cat([z, c], 1) @ weight, weight=torch.zeros(3, 12)),
            "likelihood": Own(lambda out: D.Independent(D.Laplace(out, 0.1), 1)),
        }

    is_bright = np.arange(40) % 2
    images = 0.2 + 0.6 * is_bright[:, None, None, None] + 0.1 * (IMAGES.numpy() / 255 - 0.5)
    images[::3, 0, 1, 1] = np.nan
    VAE(1, prior="stick_breaking", lr=0.02, max_epochs=40, random_state=0, **parts()).fit(
        images, condition=is_bright
    ).save(tmp_path / "own.ckpt")
    filled = load(tmp_path / "own.ckpt", **parts()).impute(images, condition=is_bright)
    np.testing.assert_allclose(filled[::3, 0, 1, 1], 0.2 + 0.6 * is_bright[::3], atol=0.1)


def test_the_kl_is_in_closed_form_where_torch_has_it():
    module = fitted(prior=Own(lambda: D.Independent(D.Laplace(torch.zeros(2), 1), 1)))
    expected = D.kl_divergence(module.posterior(TABLE).base_dist, D.Laplace(0, 1)).mean(0)
    torch.testing.assert_close(module.kl_by_dimension(TABLE), expected)


def correlated(out):
    return D.MultivariateNormal(out, torch.eye(3) + 0.5)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (TABLE, {"prior": lambda: D.Normal(torch.zeros(2), 1)}, r"batch_shape \(2,\) and.*event_shape \(2,\), such as"),
        (TABLE, {"prior": lambda: normal(torch.zeros(3), 1)}, r"event_shape \(3,\). With latent_dim=2"),
        (TABLE, {"prior": lambda: torch.zeros(2)}, "gives a Tensor"),
        (TABLE, {"prior": lambda: D.Independent(D.Uniform(-torch.ones(2), 1), 1)}, "no density to some z"),
        (TABLE, {"likelihood": lambda out: D.Normal(out, 1)}, r"gives Normal.*event_shape \(3,\), such as Independent"),
        (TABLE, {"likelihood": lambda out: normal(out.view(-1, 3, 5)[..., 0], 1)}, "`n_outputs`"),
        (TABLE, {"likelihood": lambda out: D.Independent(D.Gamma(out.exp(), 1), 1)}, "'x.' has the value -.*support"),
        (GAPPY, {"likelihood": correlated}, "gaps in 'x0'.*the likelihood Own does not factorise"),
        (TABLE, {"encoder": lambda x: x @ torch.ones(3, 4)}, r"encoder must take the shape \(n, 6\).*a flag"),
        (TABLE, {"decoder": lambda z: z @ torch.ones(3, 3)}, r"decoder must take the shape \(n, 2\)"),
        (TABLE, {"encoder": lambda x: {"mean": x}}, "gives a dict"),
        (TABLE, {"encoder": lambda x: D.Normal(x[:, :2], 1)}, r"event_shape \(2,\), as Independent"),
        (TABLE, {"encoder": lambda x: D.Independent(D.Poisson(x[:, :2].exp()), 1)}, "no rsample"),
        (TABLE, {"prior": lambda: D.MultivariateNormal(torch.zeros(2), torch.eye(2)), "free_bits": 1}, "free_bits"),
    ],
)
def test_a_wrong_part_is_refused_before_training(rows, options, message):
    module = VAEModule(
        latent_dim=2, **{key: Own(value) if callable(value) else value for key, value in options.items()}
    )
    with pytest.raises(InputError, match=message):
        fitted(rows, module=module)
    assert module.trainer.global_step == 0 and not hasattr(module, "schema")


def test_a_likelihood_that_does_not_factorise_refuses_new_gaps_too():
    module = fitted(likelihood=Own(correlated))
    assert module.log_likelihood(TABLE).isfinite().all()
    for method in (module.log_likelihood, module.impute):
        with pytest.raises(InputError, match="factorise"):
            method(GAPPY)


@pytest.mark.parametrize("network", ["mlp", "conv"])
def test_the_built_in_decoder_gives_as_many_values_as_the_likelihood_takes(network):
    likelihood = Own(lambda out: normal(out.chunk(2, 1)[0], out.chunk(2, 1)[1].exp(), 3))
    module = fitted(IMAGES, likelihood=likelihood, network=network)
    assert module.decoder(torch.zeros(5, 2)).shape == (5, 2, 3, 4) and module.sample(5).shape == (5, 1, 3, 4)
    low_rank = Own(lambda out: D.LowRankMultivariateNormal(out[:, :3], out[:, 3:].view(-1, 3, 4), torch.ones(3)))
    low_rank.n_outputs = 15
    assert fitted(likelihood=low_rank).log_likelihood(TABLE).isfinite().all()


def test_units_far_from_a_networks_are_noted_and_a_part_can_adapt_to_them():
    assert "adapt(rows)" in fitted(1000 * TABLE, likelihood=student_part()).notes[-1]
    part, seen = student_part(), []
    part.adapt = seen.append
    assert "adapt" not in " ".join(fitted(1000 * TABLE, likelihood=part).notes) and seen[0].equal(1000 * TABLE)


def test_what_a_part_learns_in_adapt_must_be_storable():
    part = student_part()
    part.adapt = lambda rows: setattr(part, "center", rows.mean(0))
    with pytest.raises(InputError, match="adapt sets 'center'.*a buffer"):
        fitted(likelihood=part)


def test_parts_that_are_assigned_after_the_fit_are_stored_and_checked(tmp_path):
    def likelihood(activation):
        return Own(lambda out: normal(activation(out), 1))

    module = fitted()
    module.likelihood = likelihood(torch.relu)
    module.save(path := tmp_path / "own.ckpt")
    assert load(path, likelihood=likelihood(torch.relu)).module_.elbo(TABLE).equal(module.elbo(TABLE))
    with pytest.raises(InputError, match="is not the one"):
        load(path, likelihood=likelihood(torch.clone))


def test_a_divergence_inside_a_users_distribution_is_explained():
    with pytest.raises(DivergedError, match="learning rate"):
        fitted(likelihood=student_part(), lr=1e6)


def test_an_assigned_prior_is_used_and_must_be_given_again(tmp_path):
    def wide():
        return Own(lambda: normal(torch.zeros(2), 3))

    module = VAEModule(latent_dim=2)
    module.prior = prior = wide()
    assert fitted(module=module).prior is prior and module.sample_latent(5000).std() == pytest.approx(3, abs=0.1)
    module.save(tmp_path / "own.ckpt")
    with pytest.raises(InputError, match="your own prior.*config="):
        load(tmp_path / "own.ckpt")
    assert load(tmp_path / "own.ckpt", prior=wide()).module_.log_likelihood(TABLE).equal(module.log_likelihood(TABLE))


def all_parts(activation=nn.Tanh, df=4.0, std=1.0, posterior="one-way flow"):
    return {
        "decoder": nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), activation(), nn.Linear(4, 3)),
        "likelihood": Own(lambda out, log_scale: student(out, log_scale, df), log_scale=torch.zeros(3)),
        "prior": Own(lambda: normal(torch.zeros(1), std)),
        "encoder": encoder_of(posterior),
    }


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("decoder", {"activation": nn.ReLU}),
        ("likelihood", {"df": 4.5}),
        ("prior", {"std": 1.05}),
        ("encoder", {"posterior": "flow"}),
    ],
)
def test_a_part_with_the_same_weights_and_other_code_is_refused(part, change, tmp_path):
    last, path = tmp_path / "last.ckpt", tmp_path / "model.ckpt"
    module = fitted(GAPPY, latent_dim=1, settings={"callbacks": [SaveLast(last)]}, **all_parts())
    module.save(path)
    load(path, **all_parts()).save(path)
    assert load(path, **all_parts()).module_.log_likelihood(GAPPY).equal(module.log_likelihood(GAPPY))
    with pytest.raises(InputError, match=f"This {part}, .* is not the one"):
        load(path, **all_parts(**change))
    with pytest.raises(InputError, match=f"This {part}, .* is not the one"):
        fitted(GAPPY, latent_dim=1, settings={"ckpt_path": last, "max_epochs": 3}, **all_parts(**change))


def test_a_part_is_refused_where_the_built_in_one_was_trained(tmp_path):
    fitted().save(tmp_path / "plain.ckpt")
    with pytest.raises(InputError, match="was not trained with your own decoder"):
        load(tmp_path / "plain.ckpt", decoder=nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3)))


def test_the_estimator_leaves_its_parts_untrained_and_pickles():
    part = student_part()
    model = VAE(2, likelihood=part, prior="vamp", max_epochs=2).fit(GAPPY.numpy())
    assert not part.weights["log_scale"].any() and model.module_.likelihood.weights["log_scale"].all()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).impute(GAPPY), model.impute(GAPPY))


@pytest.mark.parametrize(
    ("rows", "kind", "options"),
    [
        (5 + 3 * GAPPY, VAEModule, {}),
        (IMAGES, VAEModule, {"likelihood": "discretized"}),
        (IMAGES, VAEModule, {"likelihood": "bernoulli", "prior": "mixture"}),
        (5 + 3 * TABLE, AmortizedFactorAnalysisModule, {}),
    ],
)
def test_the_elbo_is_made_of_the_public_distributions_and_has_gradients(rows, kind, options):
    module, rows = fitted(rows, module=kind(latent_dim=1, **options)), rows[:4]
    q, z = module.posterior(rows), torch.linspace(-12, 12, 1201)[:, None]
    log_q, log_prior = (
        q.log_prob(z[:, None]),
        (module.prior() if kind is VAEModule else normal(0 * z[0], 1)).log_prob(z),
    )
    log_joint = module.observation(z).log_prob(rows[:, None]).T + log_prior[:, None]
    elbo = module.elbo(rows, 50_000) if kind is VAEModule else module.elbo(rows)
    assert elbo.tolist() == pytest.approx(((log_q.exp() * (log_joint - log_q)).sum(0) / 50).tolist(), abs=0.03)
    assert module.observation(z[:5]).sample((2,)).shape == (2, 5, *rows.shape[1:])
    assert all(g.isfinite().all() and g.any() for g in torch.autograd.grad(elbo.sum(), list(module.parameters())))
    assert not (module.embed(rows)[0].requires_grad or module.log_likelihood(rows).requires_grad)
    if rows.is_floating_point():
        assert torch.autograd.grad(module.elbo(x := rows.clone().requires_grad_()).sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    "rows", [GAPPY, torch.rand(20, 1, 28, 28), torch.rand(20, 3, 20, 20)], ids=["table", "grey", "colour"]
)
def test_a_fitted_model_and_its_encoder_export(rows):
    module, size = fitted(rows, hidden=None, settings={"max_epochs": 1}), {0: torch.export.Dim.DYNAMIC}
    noise._windows.cache_clear()  # as in a new process
    exported = torch.export.export(module, (rows[:4],), dynamic_shapes=(size,)).module()
    torch.testing.assert_close(exported(rows), module.embed(rows)[0])
    features = torch.rand(4, *module.likelihood.input_shape)
    torch.testing.assert_close(
        torch.export.export(module.encoder, (features,)).module()(features), module.encoder(features)
    )
