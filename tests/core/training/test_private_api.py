"""Each private part of Lightning and torch that we use still does what we take it to do."""

import multiprocessing
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import joblib.externals.loky.backend
import lightning
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import scalar

import lvm_lightning
from lvm_lightning.core.training import private_api, processes
from lvm_lightning.errors import InputError
from lvm_lightning.models import PPCAModule, VAEModule

from trainers import own_trainer


def test_no_other_file_reaches_into_them():
    private = re.compile(r"trainer\._|fit_loop|torch\.ops\.|^from (torch|lightning)\S*( import _|\._)", re.MULTILINE)
    files = Path(lvm_lightning.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text("utf-8"))] == ["private_api.py"]


@pytest.mark.filterwarnings("ignore")
def test_what_a_trainer_tells_during_a_fit():
    seen, train, val = [], DataLoader(torch.randn(6, 3), 2), DataLoader(torch.randn(4, 3), 2)

    class Watch(lightning.Callback):
        def setup(self, trainer, module, stage):
            assert private_api.trainer_of(module) is trainer and private_api.training_loader(trainer) is train

        def on_train_batch_start(self, trainer, *args):
            seen.append((private_api.active_loader(trainer, 0), private_api.is_last_batch(trainer)))

        on_validation_batch_start = on_train_batch_start

        def on_train_epoch_end(self, trainer, module):
            assert private_api.batches_this_epoch(trainer) == 3 and signal.getsignal(signal.SIGTERM) is before
            assert {"state_dict", "optimizer_states", "loops"} <= private_api.checkpoint_of(trainer).keys()

    module, before = VAEModule(hidden=[2]), signal.getsignal(signal.SIGTERM)
    trainer = own_trainer(max_epochs=1, callbacks=[Watch()], num_sanity_val_steps=0)
    assert private_api.trainer_of(module) is None and not private_api.is_spawned(trainer)
    private_api.leave_signals_alone(trainer)
    trainer.fit(module, train, val)
    assert seen == [(train, False), (train, False), (train, True), (val, False), (val, True)]


def test_the_launcher_tells_when_its_processes_are_started_and_they_are_told_of_no_loky(monkeypatch):
    events, context = [], multiprocessing.context._default_context

    def start_processes(*args, **kwargs):
        events.extend(
            [multiprocessing.get_start_method(), signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, [])]
        )
        return SimpleNamespace(processes=[None], join=join)

    def join():
        events.append(signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, []))
        raise EOFError

    monkeypatch.setattr(torch.multiprocessing, "start_processes", start_processes)
    monkeypatch.setattr(context, "_actual_context", joblib.externals.loky.backend.get_context("loky"))
    trainer = own_trainer(devices=2, strategy=processes.Spread(0, True))
    with pytest.raises(EOFError), processes.supervised(trainer):
        trainer.strategy.launcher.launch(print)
    assert events == ["spawn", True, False] and multiprocessing.get_start_method() == "loky"


def refuse():
    raise InputError("The column 'a' is empty.")


def test_an_error_of_ours_comes_back_from_a_spawned_process_with_its_type(monkeypatch):
    def in_another_process(self, function):
        try:
            function()
        except Exception as error:  # torch passes on only the text
            raise torch.multiprocessing.ProcessRaisedException(str(error), 0, 0) from None

    monkeypatch.setattr(private_api._MultiProcessingLauncher, "launch", in_another_process)
    launcher = private_api._Launcher(DDPStrategy(), start_method="spawn")
    with pytest.raises(InputError, match=r"^The column 'a' is empty.$"):
        launcher.launch(refuse)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="division"):
        launcher.launch(lambda: 1 / 0)


def test_ddp_passes_over_exempt_buffers(tmp_path):
    module = torch.nn.BatchNorm1d(2)
    private_api.exempt_buffers_from_ddp(module)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        assert not torch.nn.parallel.DistributedDataParallel(module).modules_buffers
    finally:
        torch.distributed.destroy_process_group()


def test_an_unsaved_part_is_neither_saved_nor_missed_and_a_move_is_noticed():
    whole, moves = torch.nn.Sequential(private_api.Unsaved(), private_api.NoticesMoves()), []
    whole[0].weight, whole[1]._before_move = torch.nn.Parameter(torch.ones(1)), lambda: moves.append(1)
    assert not whole.state_dict() and not whole.load_state_dict({}).missing_keys
    assert whole.double()[0].weight.dtype == torch.float64 and moves == [1]


def test_a_summary_lands_in_the_writers_own_run(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        private_api.write_summary(writer, scalar("x", 2.0))
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("x")[0].value == 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_multiplies():
    a, b, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    assert private_api.has_onednn_product()
    torch.testing.assert_close(private_api.onednn_product(a, b, bias), a @ b.T + bias)


def test_apples_gpu_is_refused_with_the_remedy():
    module = PPCAModule()
    module.trainer = own_trainer(strategy=SingleDeviceStrategy("mps"))
    with pytest.raises(InputError, match="float64.*MPS.*accelerator='cpu'"):
        module.setup("fit")


def test_an_adam_that_bypasses_its_checks_takes_adams_own_steps_and_keeps_its_hooks():
    def steps(bypasses_checks):
        torch.manual_seed(0)
        layer, hooked = torch.nn.Linear(3, 2), []
        adam = torch.optim.Adam(layer.parameters(), lr=0.1, betas=(0.8, 0.9), fused=True)
        if bypasses_checks:
            private_api.bypass_adam_checks(adam)
        schedule = torch.optim.lr_scheduler.StepLR(adam, 2)
        for step in range(6):
            layer.zero_grad()
            layer.bias.requires_grad_(step != 3)
            if step == 5:
                adam.register_step_post_hook(lambda *call: hooked.append(1))
            assert adam.step(lambda: layer(torch.randn(4, 3)).square().sum().backward() or 7) == 7
            schedule.step()
        return layer.state_dict(), adam.state_dict()["state"], hooked

    torch.testing.assert_close(steps(True), steps(False), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_on_a_part_or_on_all_modules_is_noticed(kind):
    network = torch.nn.Sequential(torch.nn.Linear(1, 1))
    for register in (
        getattr(network[0], f"register_{kind}_hook"),
        getattr(torch.nn.modules.module, f"register_module_{kind}_hook"),
    ):
        with register(lambda *call: None):
            assert private_api.is_hooked(network)
        assert not private_api.is_hooked(network)
