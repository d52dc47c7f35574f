"""Every model on a pretend CUDA device: CPU tensors that are tagged, and that fail where a GPU's would.

It finds tensors left on the wrong device. It runs no CUDA kernel, graph or backward check, so it replaces no GPU.
"""

import contextlib
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from PIL import Image
from sklearn.base import clone
from torch import Tensor
from torch.utils._pytree import tree_map

import lvm_lightning as lvm
from lvm_lightning.core.numerics import noise
from lvm_lightning.core.reports import section
from lvm_lightning.kalman.likelihood import SeriesLikelihood
from lvm_lightning.vae import clusters

import test_contract as contract
import test_contract_of_options as options

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("short_searches")]

CASES = runpy.run_path(str(Path(__file__).parent / "stored" / "cases.py"))
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
ANSWERS = {Tensor.device: CUDA, Tensor.is_cuda: True, Tensor.is_cpu: False}
NESTED, PLACES = (list, tuple, dict), (torch.device, str)
MAY_MIX = {
    "copy_",
    "__deepcopy__",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "view_as",
    "expand_as",
    "reshape_as",
}
BRIEF = {name: ["trainer.max_epochs=1"] for name in ("vae", "amortized_ppca", "amortized_fa", "sequence_vae")}
BRIEF |= {name: ["model.max_iter=2"] for name in ("gp", "gp_classifier", "kalman", "bayesian_pca")}
BRIEF |= {name: ["model.max_iter=2"] for name in ("dp_mixture", "finite_mixture", "gplvm")}


class WrongDevice(AssertionError):
    pass


def is_tagged(value):
    try:
        return isinstance(value, Tensor) and getattr(value.untyped_storage(), "pretends", False)
    except NotImplementedError:  # as inside vmap
        return None


def tree_leaves(value):
    """torch's own function would take half of these tests' time."""
    if isinstance(value, (list, tuple)):
        return [leaf for part in value for leaf in (tree_leaves(part) if isinstance(part, NESTED) else (part,))]
    return tree_leaves([*value.values()]) if isinstance(value, dict) else [value]


def is_cuda(value):
    return isinstance(value, PLACES) and str(value).startswith("cuda")


class PretendDevice(torch.overrides.TorchFunctionMode):
    """The tag is on a tensor's storage, so that views and `.data` share it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        leaves = tree_leaves([*args, *kwargs.values()])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        places = [str(leaf) for leaf in leaves if isinstance(leaf, PLACES)]
        tags = list(map(is_tagged, tensors))
        tagged = any(tags)
        if name == "__get__" and tagged and function.__self__ in ANSWERS:
            return ANSWERS[function.__self__]
        if tagged and name in ("numpy", "__array__"):
            raise WrongDevice("numpy() of a tensor on the device")
        if name == "_parse_to":
            return function(*args, **kwargs)
        if any(map(is_cuda, places)):
            tagged, (args, kwargs) = True, tree_map(lambda leaf: CPU if is_cuda(leaf) else leaf, (args, kwargs))
        elif name == "cpu" or "cpu" in places:
            tagged = False
        elif name in ("to", "type_as") and len(tensors) == 2:
            tagged = bool(tags[1])
        elif name == "new_tensor" or name in MAY_MIX:
            tagged = bool(tags[0])
        elif tagged and not all(tags):
            self.require_one_device(name, tensors, args)
        if tagged and kwargs.get("generator") is not None:
            raise WrongDevice(f"{name} on the device with a CPU generator")
        result = function(*args, **kwargs)
        if name in ("to", "cpu", "type_as", "as_tensor") and tensors and bool(is_tagged(result)) != tagged:
            result = result.clone()
        for leaf in tree_leaves(result) if tagged else ():
            if isinstance(leaf, Tensor) and is_tagged(leaf) is False:
                leaf.untyped_storage().pretends = True
        return result

    @staticmethod
    def require_one_device(name, tensors, args):
        """A CPU tensor may join as a single number or as an index, or be copied into a slice."""
        if name in ("__getitem__", "__setitem__") and is_tagged(args[0]):
            by_tensor = any(isinstance(leaf, Tensor) for leaf in tree_leaves(args[1]))
            tensors = [value for value in args[2:] if isinstance(value, Tensor) and by_tensor]
        elif name == "__setitem__" and not any(map(is_tagged, tree_leaves(args[1]))):
            return
        if any(tensor.ndim and is_tagged(tensor) is False for tensor in tensors):
            raise WrongDevice(f"{name} mixes devices")


def tagging_vmap(*given, vmap=torch.vmap, **options):
    """No tag can be read inside vmap, so its results take that of its arguments."""

    def mapped(*arguments):
        result = vmap(*given, **options)(*arguments)
        with torch._C.DisableTorchFunction():
            tagged = any(map(is_tagged, arguments))
        return tree_map(lambda leaf: leaf.to(CUDA), result) if tagged else result

    return mapped


@pytest.fixture
def pretend_device(monkeypatch):
    """Within the mode that this gives, a Trainer on the CPU moves its model and batches to the pretend device."""
    torch.get_device_module("cuda")  # which is cached, and within the mode would be the CPU's

    @contextlib.contextmanager
    def pretending():
        with monkeypatch.context() as patch, PretendDevice():
            patch.setattr(SingleDeviceStrategy, "root_device", CUDA)
            patch.setattr(torch, "vmap", tagging_vmap)
            patch.setattr(noise, "_windows", noise._new_windows)  # another thread would not pretend
            patch.setattr(CPUAccelerator, "setup_device", lambda *args: None)
            patch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
            patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**33, 2**33))
            patch.setattr(torch.cuda, "get_rng_state", lambda device: torch.get_rng_state())
            for name in ("set_rng_state", "manual_seed", "memory_reserved", "memory_allocated", "current_device"):
                patch.setattr(torch.cuda, name, lambda *args: 0)
            patch.setattr(lvm.core.training.gradient.GradientModule, "_can_capture", lambda self: False)
            yield

    return pretending


def test_the_pretence_fails_where_a_gpu_would():
    with PretendDevice():
        here, there = torch.ones(2), torch.ones(2, device=CUDA)
        assert (there[here.long()] * here[0]).device == here.to(there).device == CUDA and here.is_cpu
        assert there.cpu().numpy().sum() == 2 and there.is_cuda
        for mistake in (
            lambda: here + there,
            lambda: there[:1].numpy(),
            lambda: here[there.long()],
            lambda: np.asarray(there),
        ):
            with pytest.raises(WrongDevice):
                mistake()


@pytest.mark.parametrize("name", contract.MODELS)
def test_a_model_fits_and_answers_as_on_the_cpu(name, pretend_device):
    table = pd.read_csv(Path(__file__).parent / "stored" / "rows.csv")
    model = clone(contract.MODELS[name]).set_params(random_state=0)
    expected = contract.answers(model.fit(*contract.data_for(model, table)), table)
    with pretend_device():
        found = contract.answers(model.fit(*contract.data_for(model, table)), table)
        assert all(buffer.is_cuda for buffer in model.module_.buffers())
        assert not hasattr(model, "sample") or len(model.sample(2)) == 2
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", CASES["CASES"])
def test_every_part_keeps_to_the_device(name, pretend_device, monkeypatch):
    model, search = CASES["CASES"][name][0], SeriesLikelihood.quasi_newton
    # Further iterations would only repeat the same operations.
    monkeypatch.setattr(SeriesLikelihood, "quasi_newton", lambda *given: search(*given[:3], 1, *given[4:]))
    model.set_params(**{"max_iter": 3} if "max_iter" in model.get_params() else {})
    with pretend_device():
        assert CASES["answers"](CASES["fitted"](name), name) and model.module_.device == CUDA


@pytest.mark.parametrize("name", contract.MODELS)
def test_a_run_is_scored_and_reported(name, pretend_device, run, monkeypatch):
    """A figure has taken its numbers before it is rendered, and test_contract.py renders each model's."""
    blank, render = Image.new("RGB", (1, 1)), section.rendered
    monkeypatch.setattr(section, "rendered", lambda picture, form: render(blank, form.replace("svg", "png")))
    with pretend_device():
        folder, _ = run(f"model={name}", *BRIEF.get(name, ()))
    assert (folder / "report.html").exists()


@pytest.mark.parametrize("name", options.CASES)
def test_the_vaes_options_keep_to_the_device(name, pretend_device, monkeypatch):
    monkeypatch.setattr(clusters, "_FIRST_STEPS", 3)
    _, x, condition = options.CASES[name]
    with pretend_device():
        model = options.unfitted(name).set_params(max_epochs=2).fit(x, condition=condition)
        assert np.isfinite(options.answers(model, x, condition)).all() and model.module_.device == CUDA
        assert len(model.sample(2, condition=None if condition is None else condition[:2])) == 2


def test_their_figures_keep_to_it_too(pretend_device, run, monkeypatch):
    blank, render = Image.new("RGB", (1, 1)), section.rendered
    monkeypatch.setattr(section, "rendered", lambda picture, form: render(blank, form.replace("svg", "png")))
    with pretend_device():
        folder, _ = run("model.prior=stick_breaking", "data.condition=label", "data.test_fraction=0.8", *BRIEF["vae"])
    assert (folder / "results/assignments.csv").exists()
