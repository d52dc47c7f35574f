"""torch is imported where it is needed: the process that hands out the tests would keep all others waiting for it."""

import copy
import gc
import json
import multiprocessing.forkserver
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import settings

from lvm_lightning.cli.hydra_app import CONFIGS, plain

SCRIPTS = Path(__file__).parents[1] / "scripts"
AS_SCRIPT = """
import os, runpy, sys
os.chdir(folder)
os.environ.update(environment)
for number, file in enumerate(streams, 1):
    os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), number)
sys.argv[:], sys.path[:0] = line, [os.path.dirname(line[0])]
runpy.run_path(line[0], run_name="__main__")
"""
SLURM_TASKS = dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE"), "2")
LAUNCHERS = {  # the variables that hold a process's rank, and the others
    "torchrun": (("RANK", "LOCAL_RANK"), {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "GROUP_RANK": "0"}),
    "slurm": (("SLURM_PROCID", "SLURM_LOCALID"), SLURM_TASKS | {"SLURM_NODEID": "0"}),
}

OF_PLUMBING = {"cli", "evaluations", "remedies", "reports", "runs"}  # folders whose tests judge no model's accuracy

# Calls that make the host wait for a CUDA device.
HOST_READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"}
HOST_READS |= {"nonzero", "unique", "cholesky_inverse", "linalg_cholesky"}

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure():
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers, which start after this, take a core each
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each new interpreter would compile the package again
    gc.disable()  # until all is imported


def pytest_itemcollected(item):
    if item.path.parent.name in OF_PLUMBING:
        item.fixturenames.insert(0, "short_searches")


def pytest_collection_finish():
    gc.freeze()  # or each full collection sifts all that was imported
    gc.set_threshold(50_000)
    gc.enable()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _one_search_for_plugins_and_gpus():
    """Each Trainer would read the entry points of every installed package again, and look for NVIDIA's library."""
    import torch
    from lightning.pytorch.trainer.connectors import callback_connector

    callback_connector._load_external_callbacks = cache(callback_connector._load_external_callbacks)
    torch.cuda.device_count = cache(torch.cuda.device_count)


@pytest.fixture(autouse=True)
def _seed():
    import torch

    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(scope="module")
def short_searches():
    from short_searches import SHORTER, put_in_force

    with pytest.MonkeyPatch.context() as patch:
        put_in_force(patch, SHORTER)
        yield


@pytest.fixture
def little_patience(monkeypatch):
    """A network stops after a few epochs without progress, for tests that ask only whether it runs."""
    monkeypatch.setattr("lvm_lightning.models.GradientModule._auto_patience", lambda self: 3)


@pytest.fixture(scope="session")
def configure():
    """Hydra's two steps, of which the slow one, that joins the chosen groups' files, is taken once for each choice."""

    @cache
    def of_groups(name, groups):
        with initialize_config_dir(CONFIGS, version_base="1.3"):
            return compose(name, list(groups))

    def configure(name, *overrides):
        parsed = OverridesParser.create().parse_overrides(list(overrides))
        groups = [each for each in parsed if Path(CONFIGS, each.key_or_group).is_dir()]
        config = copy.deepcopy(of_groups(name, tuple(each.input_line for each in groups)))
        ConfigLoaderImpl._apply_overrides_to_config([each for each in parsed if each not in groups], config)
        return plain(config)

    return configure


@pytest.fixture(scope="session")
def run(configure, tmp_path_factory):
    """What `train.py <overrides>` does, in this process. Returns the run's folder and its metrics."""
    from lvm_lightning.cli.run import train

    def run(*overrides, folder=None):
        folder = folder or Path(tmp_path_factory.mktemp("run"))
        train(configure("train", "trainer=cpu", "trainer.enable_progress_bar=false", *overrides), folder)
        return folder, json.loads((folder / "metrics.json").read_text())

    return run


@pytest.fixture(scope="session")
def birds():
    """A small table of every kind of column, with gaps. Mass follows length, and sex follows mass."""
    generator = np.random.default_rng(0)
    length = generator.normal(40, 5, 120).round(1)
    mass = (100 * length + generator.normal(0, 80, 120)).round()
    frame = pd.DataFrame(
        {
            "ring": [f"{number:04d}" for number in range(120)],
            "seen": pd.date_range("2020-01-01", periods=120, freq="3D").strftime("%Y-%m-%d"),
            "island": generator.choice(["Ærø", "Dream", "Biscoe"], 120),
            "length": length,
            "mass": mass,
            "sex": np.where(mass > 4000, "male", "female"),
        }
    )
    frame.loc[[3, 50], "length"] = frame.loc[[7, 50], "mass"] = frame.loc[[9, 11], "sex"] = np.nan
    return frame


@pytest.fixture(scope="session")
def scores_of():
    from lvm_lightning.core.abilities import summary_of
    from lvm_lightning.core.training.means import means_of

    return lambda module, rows: summary_of(module, means_of(module._row_scores(rows)))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """From this call on, CPU tensors take a GPU's routes. Gives the set of HOST_READS that a method then makes."""
    import torch

    reads = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.update({function.__name__} & HOST_READS)
            return function(*args, **kwargs or {})

    def as_on_a_gpu(owner, name):
        method = getattr(owner, name)

        def watched(*arguments):
            with Watch():
                return method(*arguments)

        monkeypatch.setattr(owner, name, watched)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        return reads

    return as_on_a_gpu


@pytest.fixture(scope="session")
def forks():
    """Processes that fork from one that has imported the libraries, which takes seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture(scope="session")
def in_background(forks, tmp_path_factory):
    """Starts a script in a fork. Gives the process, and the files of its output and its errors."""

    def in_background(line, folder, **environment):
        streams = [tmp_path_factory.mktemp("command") / name for name in ("stdout", "stderr")]
        given = {"line": list(map(str, line)), "folder": folder, "streams": streams, "environment": environment}
        process = forks.Process(target=exec, args=(AS_SCRIPT, given))
        process.start()
        return process, streams

    return in_background


def finished(process, streams):
    process.join(300)
    process.kill()
    return subprocess.CompletedProcess(process.name, process.exitcode, *(file.read_text() for file in streams))


@pytest.fixture(scope="session")
def command(in_background):
    """Runs one of the scripts in a folder, as a user would: in a fork, or if `fresh` in a new interpreter."""

    def command(script, folder, *arguments, fresh=False):
        line = SCRIPTS / f"{script}.py", *arguments
        if fresh:
            return subprocess.run([sys.executable, *line], cwd=folder, capture_output=True, text=True, timeout=300)
        return finished(*in_background(line, folder))

    return command


@pytest.fixture(scope="session")
def launched(in_background):
    """Runs a script in two forks that meet on loopback, with the environment that a launcher would give them."""
    from lightning.fabric.plugins.environments.lightning import find_free_network_port

    def launched(line, folder, launcher="torchrun"):
        ranks, shared = LAUNCHERS[launcher]
        shared = shared | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
        shared |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        started = [in_background(line, folder, **dict.fromkeys(ranks, rank), **shared) for rank in "01"]
        return [finished(*process) for process in started]

    return launched


@pytest.fixture(scope="session")
def in_two_processes(launched, tmp_path_factory):
    """Fits {name: (module, data, settings)} in two gloo processes; gives each one's module, or refusal."""
    from lvm_lightning.core.training.base import LatentModule

    from short_searches import in_force

    def in_two_processes(jobs):
        folder = tmp_path_factory.mktemp("processes")
        (folder / "jobs.pickle").write_bytes(pickle.dumps((jobs, in_force())))
        for result in launched([Path(__file__).with_name("in_two_processes.py"), folder], folder):
            assert result.returncode == 0, result.stderr
        read = {".txt": Path.read_text, ".ckpt": LatentModule.load_from_checkpoint}
        return {name: [read[path.suffix](path) for path in sorted(folder.glob(f"{name}-*"))] for name in jobs}

    return in_two_processes
