"""Real processes, stopped for real."""

import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import lvm_lightning as lvm
from lvm_lightning._signals import handlers_restored, interruptible
from lvm_lightning.cli.run import train
from lvm_lightning.core.training import checkpoints
from lvm_lightning.runs.record import Record

VAE = "model=vae", "data=wine", "model.patience=null", "model.hidden=[8]", "model.eval_samples=2", "report=false"


@pytest.fixture
def start(configure, forks, tmp_path):
    """Starts or resumes an endless run, and waits until it has written a file anew."""
    processes = []

    def start(name, *overrides):
        def written():
            return [path.stat().st_mtime_ns for path in tmp_path.glob(name)]

        quiet = "trainer=cpu", "trainer.enable_progress_bar=false", "trainer.max_epochs=1000000"
        before, settings = written(), configure("train", *VAE, *quiet, *overrides)
        processes.append(process := forks.Process(target=train, args=(settings, tmp_path, (), True)))
        process.start()
        while written() == before:
            assert process.is_alive()
            time.sleep(0.002)
        return process

    yield start
    for process in processes:
        process.kill()


def assert_goes_on_like_an_unbroken_run(run, last, *overrides):
    options = *VAE, *overrides, f"trainer.max_epochs={checkpoints.read(last)['epoch'] + 2}"
    resumed, unbroken = (lvm.load(run(*options, *more)[0] / "model.ckpt") for more in ([f"ckpt_path={last}"], []))
    torch.testing.assert_close(resumed.module_.state_dict(), unbroken.module_.state_dict(), atol=0, rtol=0)


def test_thirty_kills_leave_every_checkpoint_loadable(start, run, tmp_path):
    for delay in np.random.default_rng(0).uniform(0, 0.06, 30):
        process = start("last.ckpt")
        time.sleep(delay)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and Record.read(tmp_path).status == "unfinished"
        assert [lvm.load(path).module_.name for path in tmp_path.glob("*.ckpt")] == ["vae"]
    assert len(list(tmp_path.glob(".*.tmp"))) <= 1
    assert_goes_on_like_an_unbroken_run(run, tmp_path / "last.ckpt")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_that_resumes(start, run, tmp_path, number):
    process = start("last.ckpt")
    os.kill(process.pid, number)
    process.join(60)
    assert process.exitcode == 128 + number
    assert_goes_on_like_an_unbroken_run(run, tmp_path / "last.ckpt")


def test_a_signal_in_the_first_epoch_leaves_one_too_and_names_no_other_runs(run, tmp_path, monkeypatch, capsys):
    def advice(folder, *overrides):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
            patch.setattr(lvm.models.VAEModule, "on_train_batch_end", lambda *args: signal.raise_signal(signal.SIGTERM))
            run(*VAE, *overrides, folder=folder)
        return capsys.readouterr().err

    last = tmp_path / "last.ckpt"
    assert f"ckpt_path={last}" in advice(tmp_path)
    assert_goes_on_like_an_unbroken_run(run, last)
    assert f"ckpt_path={last}" in advice(tmp_path, "seed=1")
    assert_goes_on_like_an_unbroken_run(run, last, "seed=1")
    assert_goes_on_like_an_unbroken_run(run, Path(f"{tmp_path}-earlier/last.ckpt"))
    begun = run(*VAE, "trainer.max_epochs=1")[0] / "last.ckpt"
    assert f"ckpt_path={begun}" in advice(tmp_path, f"ckpt_path={begun}")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_part_of_a_prediction(run, in_background, tmp_path, number):
    model = run("model=ppca", "data=wine", "report=false")[0] / "model.ckpt"
    script = Path(__file__).parents[3] / "scripts" / "predict.py"
    line = script, f"checkpoint={model}", "task=sample", "n=1000000", "output=new.csv"
    process, (_, errors) = in_background(line, tmp_path)
    while not any(path.stat().st_size for path in tmp_path.glob(".*.tmp")):
        assert process.is_alive()
        time.sleep(0.002)
    os.kill(process.pid, number)
    process.join(60)
    assert (process.exitcode, errors.read_text(), list(tmp_path.iterdir())) == (128 + number, "", [])


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_disk_that_fills_up_costs_no_checkpoint(start, run, tmp_path):
    process = start("last.ckpt")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    process.join(60)
    assert process.exitcode == 1 and "File too large" in Record.read(tmp_path).error
    assert not list(tmp_path.glob(".*.tmp"))
    assert_goes_on_like_an_unbroken_run(run, tmp_path / "last.ckpt")


def test_a_folder_that_cannot_be_written_is_named_before_the_fit(command, tmp_path):
    (tmp_path / "outputs").touch()
    result = command("train", tmp_path, *VAE)
    assert result.returncode == 1 and "Choose another with hydra.run.dir" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signal_inside_a_finalizer_is_not_lost_and_a_second_spares_the_cleanup():
    class Signals:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    cleaned = False
    with pytest.raises(SystemExit, match="143"), interruptible():
        try:
            Signals()
            for _ in range(3000):
                time.sleep(0.01)
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned = True
    assert cleaned


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_estimator_leaves_signals_to_the_users_own_handlers(number, monkeypatch):
    class Terminated(Exception):
        pass

    def terminate(*args):
        raise Terminated

    before = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: terminate}
    monkeypatch.setattr(lvm.models.VAEModule, "on_train_batch_end", lambda *args: signal.raise_signal(number))
    with handlers_restored():
        for own, handler in before.items():
            signal.signal(own, handler)
        with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else Terminated):
            lvm.VAE(max_epochs=2).fit(np.eye(20))
        assert {own: signal.getsignal(own) for own in before} == before


FIT_UNTIL_TERMINATED = """
import signal, numpy, lvm_lightning.models
lvm_lightning.models.VAEModule.on_train_batch_end = lambda *args: signal.raise_signal(signal.SIGTERM)
lvm_lightning.VAE(max_epochs=2).fit(numpy.eye(20))
"""


def test_sigterm_ends_a_users_process_as_it_would_without_us(forks):
    (process := forks.Process(target=exec, args=(FIT_UNTIL_TERMINATED, {}))).start()
    process.join(60)
    assert process.exitcode == -signal.SIGTERM


def test_under_submitit_sigterm_is_left_to_it(run, monkeypatch):
    passed = []
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setattr(lvm.models.VAEModule, "on_train_epoch_start", lambda *args: signal.raise_signal(signal.SIGTERM))
    with handlers_restored():
        signal.signal(signal.SIGTERM, lambda number, frame: passed.append(number))
        folder, _ = run(*VAE, "trainer.max_epochs=2")
    assert passed == [signal.SIGTERM] * 2 and Record.read(folder).status == "finished"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fits_in_threads_repeat_by_their_seed():
    x = np.random.default_rng(0).normal(size=(60, 3))

    def sampled(seed):
        return lvm.VAE(hidden=[4], max_epochs=3, random_state=seed).fit(x).sample(2)

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(sampled, range(3))), list(map(sampled, range(3))))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_while_processes_start_prints_no_traceback(in_background, tmp_path):
    script = Path(__file__).parents[3] / "scripts" / "train.py"
    process, (_, errors) = in_background((script, "model=ppca", "trainer=ddp_cpu"), tmp_path)

    def importing():
        children = [
            child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())
        ]
        return [child for child in children if "libtorch" in Path(f"/proc/{child.pid}/maps").read_text()]

    while not (children := importing()):
        assert process.is_alive()
        time.sleep(0.02)
    for child in children:  # a terminal sends it to all of them
        child.send_signal(signal.SIGINT)
    time.sleep(0.3)
    os.kill(process.pid, signal.SIGINT)
    process.join(60)
    assert process.exitcode == 130 and "Traceback" not in errors.read_text()
    assert not any(child.is_running() for child in children)
