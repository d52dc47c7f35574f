"""No shortcut is taken where a user's code could notice it."""

from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lvm_lightning.models import AmortizedPPCAModule, GradientModule, VAEModule

import own_code
from trainers import own_trainer

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)).cumsum(1)


def fit(module, ckpt_path=None, **options):
    torch.manual_seed(0)
    (trainer := own_trainer(**{"max_epochs": 2} | options)).fit(module, DataLoader(X, 10), ckpt_path=ckpt_path)
    return trainer


class Projection(GradientModule):
    def __init__(self, start, **training):
        super().__init__(**training)
        self.weight = nn.Parameter(start())

    def objective(self, x):
        return -(x.to(self.weight) @ self.weight - 1).abs().square().sum(1)


STARTS = {
    "a slice": lambda: torch.eye(6)[:, :2],
    "transposed": lambda: torch.eye(2, 6).T,
    "complex": lambda: torch.eye(6, 2) * (1 + 1j),
}


@pytest.mark.parametrize("start", STARTS)
def test_any_parameter_gets_the_steps_of_torchs_adam(start):
    fit(default := Projection(STARTS[start], lr=0.01, patience=None))
    fit(plain := Projection(STARTS[start], lr=0.01, patience=None, optimizer=partial(torch.optim.Adam, lr=0.01)))
    assert default.weight.equal(plain.weight) and not default.weight.equal(STARTS[start]())


def test_so_does_one_that_is_put_into_a_built_in_network_and_resumed(tmp_path):
    trainer = fit(module := VAEModule(hidden=[4], latent_dim=2))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert trainer.optimizers[0].param_groups[0]["fused"]
    module.decoder[0].weight = nn.Parameter(torch.eye(4)[:, :2])
    assert not fit(module, tmp_path / "last.ckpt", max_epochs=3).optimizers[0].param_groups[0]["fused"]


class Own(nn.Linear):
    pass


CHANGES = {
    "a subclass": lambda module: setattr(module, "__class__", own_code.Penalized),
    "an objective": lambda module: setattr(module, "objective", module.objective),
    "a layer": lambda module: module.decoder.__setattr__("extra", Own(1, 1)),
    "a hook": lambda module: module.encoder.register_forward_hook(print),
    "a callback": lambda module: module.trainer.callbacks.append(lightning.Callback()),
    "fine-tuning": lambda module: module.trainer.callbacks.append(own_code.Release()),
    "DDP": lambda module: setattr(module, "trainer", own_trainer(devices=1, strategy=DDPStrategy())),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("model", [partial(VAEModule, hidden=[4]), partial(AmortizedPPCAModule, latent_dim=1)])
def test_a_cuda_graph_replays_only_what_is_ours(model, change):
    fit(module := model(), callbacks=[EarlyStopping("train/loss")], max_epochs=1)
    module._device = torch.device("cuda", 0)
    assert module._can_capture()
    CHANGES[change](module)
    assert not module._can_capture()


@pytest.mark.parametrize("model", [partial(VAEModule, hidden=[4], warmup_epochs=3), own_code.Spare])
def test_a_compiled_model_is_compiled_in_its_first_epochs_only_and_trains_as_a_plain_one(model):
    def backend(graph, inputs):
        graphs.append(module.current_epoch)
        return graph

    graphs = []
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        fit(torch.compile(module := model(), backend=backend), max_epochs=4)
    fit(plain := model(), max_epochs=4)
    assert set(graphs) == {0}
    assert module.history["train/objective"] == pytest.approx(plain.history["train/objective"], rel=1e-4)
