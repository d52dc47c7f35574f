"""Every use of a private part of Lightning or torch. Each has a test, most in tests/core/training/test_private_api.py.

They were read in Lightning 2.6, which pyproject.toml therefore holds to.
"""

import multiprocessing
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.multiprocessing import ProcessRaisedException
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from lvm_lightning.errors import LVMError


def trainer_of(module: lightning.LightningModule) -> lightning.Trainer | None:
    """Return the module's Trainer or None. The public property raises where there is none."""
    return module._trainer


def is_fitting(module: lightning.LightningModule) -> bool:
    return (trainer := trainer_of(module)) is not None and trainer.state.fn == "fit"


def training_loader(trainer: lightning.Trainer) -> Any:
    """There is no public way to the training data before the optimizer is made."""
    return trainer.fit_loop._data_source.dataloader()


def validation_loaders(trainer: lightning.Trainer) -> list[Any]:
    """Return a fit's validation DataLoaders, before Lightning has set them up."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if not source.is_defined() or not trainer.limit_val_batches:
        return []
    loaders = source.dataloader()
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def active_loader(trainer: lightning.Trainer, index: int) -> Any:
    """Return the DataLoader that is being read, with the sampler that Lightning gave it."""
    return trainer._active_loop._combined_loader.flattened[index]  # type: ignore[union-attr]


def active_loader_count(trainer: lightning.Trainer) -> int:
    return len(trainer._active_loop._combined_loader.flattened)  # type: ignore[union-attr]


def logs_hyperparameters(module: lightning.LightningModule) -> bool:
    return module._log_hyperparams


def is_last_batch(trainer: lightning.Trainer) -> bool:
    """Say whether the running loop is at its last batch. The public property knows only the training loop."""
    loop: Any = trainer._active_loop
    return getattr(loop, "epoch_loop", loop).batch_progress.is_last_batch


def batches_this_epoch(trainer: lightning.Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def checkpoint_of(trainer: lightning.Trainer) -> dict[str, Any]:
    """Return what `save_checkpoint` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def leave_signals_alone(trainer: lightning.Trainer) -> None:
    """Lightning's own handler would turn SIGTERM into an exit with status 0."""
    trainer._signal_connector.register_signal_handlers = _nothing  # type: ignore[method-assign]


def _nothing() -> None:
    pass


def bypass_adam_checks(adam: torch.optim.Adam) -> None:
    """Let a fused Adam on the CPU go straight to its kernel. Its checks before that take as long as the kernel."""
    adam.step = MethodType(_quick_step, adam)  # type: ignore[method-assign]


def _quick_step(adam: torch.optim.Adam, closure: Callable[[], Any] | None = None) -> Any:
    with torch.enable_grad():
        loss = closure() if closure else None
    hooks = adam._optimizer_step_pre_hooks, adam._optimizer_step_post_hooks
    is_watched = any((*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks))
    if is_watched or not all(_is_usual(adam, group) for group in adam.param_groups):
        type(adam).step(adam)
        return loss
    for group in adam.param_groups:
        weights, (beta1, beta2) = group["params"], group["betas"]
        gradients, states = [weight.grad for weight in weights], [adam.state[weight] for weight in weights]
        first, second, counts = ([own[key] for own in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        with torch.no_grad():
            torch._foreach_add_(counts, 1)
            torch._fused_adam_(weights, gradients, first, second, [], counts, beta1=beta1, beta2=beta2, **options)
    return loss


def _is_usual(adam: torch.optim.Adam, group: dict[str, Any]) -> bool:
    is_ready = all(adam.state.get(w) and w.grad is not None and not w.grad.is_sparse for w in group["params"])
    return is_ready and group["fused"] and not (group["amsgrad"] or group["weight_decay"])


def is_hooked(module: nn.Module) -> bool:
    """Say whether any hook watches or changes the calls or gradients of a module or of its parts."""
    names = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return (
        any(getattr(nn.modules.module, f"_global{name}") for name in names)
        or any(getattr(part, name) for part in module.modules() for name in names)
        or any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in module.parameters())
    )


def allow_unused_parameters(strategy: DDPStrategy) -> None:
    strategy._ddp_kwargs.setdefault("find_unused_parameters", True)


def exempt_buffers_from_ddp(module: nn.Module) -> None:
    module._ddp_params_and_buffers_to_ignore = [name for name, _ in module.named_buffers()]  # type: ignore[assignment]


class Unsaved(nn.Module):
    """A module that is left out of `state_dict`, and that `load_state_dict` does not miss."""

    def _save_to_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        pass

    def _load_from_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        pass


class NoticesMoves(nn.Module):
    """A module that is told before `to`, `cuda` and the like move it, also as part of another."""

    def _before_move(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._before_move()
        return super()._apply(*args, **kwargs)


class HoldsConstants(nn.Module):
    """A module with tensors that follow its device and nothing else.

    As buffers they would be rounded by `float()`, and averaged by a callback that averages the weights.
    """

    _constants: tuple[str, ...] = ()

    def hold(self, **constants: Tensor) -> None:
        vars(self).update(constants, _constants=(*self._constants, *constants))

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        for name in self._constants:
            constant = vars(self)[name]
            vars(self)[name] = constant.to(fn(constant.new_empty(0)).device)
        return super()._apply(fn, *args, **kwargs)


def is_spawned(trainer: lightning.Trainer) -> bool:
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


class _Launcher(_MultiProcessingLauncher):
    on_started: Callable[[], object]

    def __setattr__(self, name: str, value: Any) -> None:
        """The launcher starts its processes and waits for them in one call, and in between sets only `procs`."""
        super().__setattr__(name, value)
        if name == "procs" and value:
            self.on_started()

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Raise a process's error here too, if it is one of ours. torch would pass on only its text."""
        failures = multiprocessing.get_context("spawn").SimpleQueue()
        try:
            return super().launch(partial(_reporting, failures, function), *args, **kwargs)
        except ProcessRaisedException:
            if failures.empty():
                raise
            raise failures.get() from None


def _reporting(failures: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except LVMError as error:
        failures.put(error)
        raise


def when_spawned(trainer: lightning.Trainer, call: Callable[[], object]) -> None:
    """Have the launching process make this call as soon as all the others are started."""
    assert isinstance(trainer.strategy, DDPStrategy)
    trainer.strategy._launcher = launcher = _Launcher(trainer.strategy, start_method="spawn")
    launcher.on_started = call


def write_summary(writer: Any, summary: Any) -> None:
    """A SummaryWriter's own `add_hparams` opens a second run."""
    writer._get_file_writer().add_summary(summary)


def has_onednn_product() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute a bᵀ + bias with oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


def relu_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.default(gradient, output, 0)


def tanh_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return torch.ops.aten.tanh_backward.default(gradient, output)


def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward.default(gradient, x)
