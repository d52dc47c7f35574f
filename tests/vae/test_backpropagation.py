import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lvm_lightning.data.schema import Schema
from lvm_lightning.models import VAEModule
from lvm_lightning.parts import dense
from lvm_lightning.vae.backpropagation import TextbookVAE

from trainers import own_trainer

IMAGES = torch.randint(256, (24, 1, 4, 6), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def built(rows=IMAGES, kind=VAEModule, **options):
    torch.manual_seed(0)
    module = kind(**{"latent_dim": 3, "hidden": [7], "likelihood": "bernoulli"} | options)
    module._build_and_initialize(Schema.of_tensor(rows), rows)
    return module.train()


def assert_equals_autograd(module, rows, **tolerance):
    torch.manual_seed(1)
    terms = module.objective(rows)
    gradients = torch.autograd.grad(-terms["objective"], list(module.parameters()))
    torch.manual_seed(1)
    assert module._backpropagation()(rows) == pytest.approx({k: v.item() for k, v in terms.items()}, rel=1e-5)
    torch.testing.assert_close([weight.grad for weight in module.parameters()], list(gradients), **tolerance)


@given(
    st.sampled_from(["bernoulli", "gaussian", "censored"]),
    st.sampled_from(["silu", "relu", "tanh"]),
    st.lists(st.integers(1, 9), max_size=3),
    st.sampled_from([0.0, 0.3, 1.0]),
    st.integers(1, 24),
)
def test_the_written_gradient_equals_autograds(likelihood, activation, hidden, beta, rows):
    module = built(likelihood=likelihood, activation=activation, hidden=hidden, beta=beta).double()
    assert_equals_autograd(module, IMAGES[:rows], atol=1e-11, rtol=1e-9)


def test_so_it_does_at_clamped_variances_wild_logits_and_other_pixel_ranges():
    module = built()
    module.encoder[-1].bias.data[3], module.decoder[-1].bias.data[:3] = -50, torch.tensor([-200, 200, 60])
    assert_equals_autograd(module, IMAGES)
    assert_equals_autograd(built(IMAGES.float(), likelihood="gaussian"), IMAGES.float())
    bounded = IMAGES.float().clamp(60, 200)
    assert_equals_autograd(built(bounded, likelihood="censored"), bounded)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_so_it_does_through_onednn(monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 0)
    monkeypatch.setattr(dense.Dense, "onednn", True)
    assert_equals_autograd(built(), IMAGES)


def trained(module, rows=IMAGES, **trainer):
    torch.manual_seed(2)
    own_trainer(max_epochs=3, **trainer).fit(module, DataLoader(rows, 8))
    return module


@pytest.fixture
def steps_by_hand(monkeypatch):
    steps, call = [], TextbookVAE.__call__
    monkeypatch.setattr(TextbookVAE, "__call__", lambda *given: steps.append(call(*given)) or steps[-1])
    return steps


@pytest.mark.parametrize("case", ["plain", "clipped", "holes", "lbfgs"])
def test_a_fit_equals_one_by_autograd(case, steps_by_hand, monkeypatch):
    rows, options = IMAGES / 255, {"optimizer": lambda w: torch.optim.LBFGS(w, 0.01, 2)} if case == "lbfgs" else {}
    rows[10, 0, 0, 0] = torch.nan if case == "holes" else 0
    trainer = {"gradient_clip_val": 0.1} if case == "clipped" else {}
    by_hand = trained(built(warmup_epochs=2, **options).double(), rows, **trainer)
    assert sum(map(bool, steps_by_hand)) == {"holes": 3, "lbfgs": 18}.get(case, 9)
    monkeypatch.setattr(TextbookVAE, "of", lambda model: None)
    plain = trained(built(warmup_epochs=2, **options).double(), rows, **trainer)
    torch.testing.assert_close(by_hand.state_dict(), plain.state_dict(), atol=1e-9, rtol=0)
    torch.testing.assert_close(by_hand.history, plain.history, rtol=1e-6, atol=0)


class Penalized(VAEModule):
    def training_step(self, *args):
        return super().training_step(*args) + self.decoder[0].weight.square().sum()


CHANGES = {
    "a forward hook": lambda module: module.decoder[0].register_forward_hook(lambda *call: None),
    "a gradient hook": lambda module: module.decoder[0].bias.register_hook(lambda gradient: gradient),
    "a frozen layer": lambda module: module.encoder[2].requires_grad_(False),
    "weight normalization": lambda module: torch.nn.utils.parametrizations.weight_norm(module.decoder[0]),
    "dropout": lambda module: module.decoder.insert(1, torch.nn.Dropout()),
    "free bits": lambda module: setattr(module, "free_bits", 0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_network_is_left_to_autograd(change, steps_by_hand):
    CHANGES[change](module := built())
    assert len(trained(module).history["train/elbo"]) == 3 and not steps_by_hand


def test_so_are_subclasses_other_parts_and_accumulated_gradients(steps_by_hand):
    trained(built(kind=Penalized)), trained(built(), accumulate_grad_batches=2)
    for options in ({"prior": "mixture"}, {"importance_samples": 2}, {"likelihood": "gaussian", "variance": "decoder"}):
        trained(built(**options))
    assert not steps_by_hand
