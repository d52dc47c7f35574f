import io
import re
import shlex
import sys
import tempfile
import warnings
from contextlib import chdir, redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

from lvm_lightning.errors import LVMError

from .following import changed_call, changed_line

AS_IN_SKLEARN = "Sparse data needs|Reshape your data"  # refusals that have its types, and not ours
DEFAULTS = {
    "train": "model=pca data=table data.path=clean.csv logger=none report=false trainer.enable_progress_bar=false",
    "predict": "checkpoint=ppca.ckpt task=embed output=out.csv",
    "optimize": "space=space.yaml experiments=trials.csv objective=y goal=maximize",
}
BRIEF = {
    "vae": "model.latent_dim=1 model.hidden=[4] model.eval_samples=2 trainer.max_epochs=1",
    "amortized_fa": "model.latent_dim=1 trainer.max_epochs=1",
    "gp": "model.max_iter=1 model.hyperparameters=maximum_likelihood",
    "kalman": "model.structure=local_level model.max_iter=1 model.parameter_uncertainty=false",
    "pca": "model.parameter_uncertainty=false",
    "fa": "model.latent_dim=1 model.max_iter=2 model.parameter_uncertainty=false",
    "dp_mixture": "model.max_iter=1",
}


def by_key(*lines):
    return {word.partition("=")[0]: word for line in lines for word in shlex.split(line)}


@pytest.fixture(scope="session")
def settings_of(configure):
    """A row's command line as settings, over the command's defaults and the model's brief options."""

    def settings_of(command, line):
        given = by_key(DEFAULTS[command], line)
        given = by_key(BRIEF.get(given.get("model", "").removeprefix("model="), "")) | given
        if command == "train":
            given = by_key("trainer.accelerator=cpu") | given
            if given["data"] != "data=table":
                del given["data.path"]
            if given["data"] == "data=image_folder":
                given = by_key("data.root=pictures data.size=4") | given
        return configure(command, *given.values())

    return settings_of


@pytest.fixture(scope="module")
def attempt(request, settings_of, tmp_path_factory):
    """Runs a command line or a call among the module's FILES. Gives its refusal or None, and all that it said."""
    from lvm_lightning.cli.compare import main
    from lvm_lightning.cli.laboratory import propose
    from lvm_lightning.cli.prediction import predict
    from lvm_lightning.cli.run import train

    from . import samples

    folder, files = tmp_path_factory.mktemp("files"), samples.FILES | getattr(request.module, "FILES", {})

    def provide(text):
        for name in files.keys() & re.findall(r"[\w.]+", text):
            if isinstance(contents := files[name], str) and contents.startswith("train "):
                if not Path(name).exists():
                    carry_out(contents, Path(name))
            elif name.startswith("trials") or not Path(name).exists():  # optimize adds to its file
                samples.write(Path(name), contents)

    def compare(folders):
        with patch("sys.argv", ["compare", *folders]), patch("lvm_lightning.runs.comparison.write_comparison"):
            try:
                main()
            except SystemExit as error:
                raise LVMError(f"{sys.stdout.getvalue()}{error.code}") from None  # its table says why

    def carry_out(line, run_folder=None):
        command, _, overrides = line.partition(" ")
        if command == "compare":
            provide(overrides)
            return compare(overrides.split())
        settings = settings_of(command, overrides)
        provide(repr(settings))
        if command == "train":
            overridden = [key.lstrip("+~") for key in by_key(overrides)]
            train(settings, run_folder or Path(tempfile.mkdtemp(dir=folder)), overridden)
        else:
            {"predict": predict, "optimize": propose}[command](**settings)

    def attempt(what):
        with chdir(folder), redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                carry_out(what) if isinstance(what, str) else what()
            except (LVMError, ValueError, TypeError) as error:
                if not isinstance(error, LVMError) and not re.search(AS_IN_SKLEARN, str(error)):
                    raise
                return error, str(error)
        return None, "\n".join([printed.getvalue(), *(str(warning.message) for warning in warned)])

    yield attempt
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]


@pytest.fixture(scope="module")
def follow(attempt):
    """Checks that a row's attempt meets its words, and that each remedy succeeds without them."""
    once = cache(attempt)  # many remedies lead to the same command line

    def follow(row):
        first, words, *remedies = row
        said = attempt(first)[1]
        match = re.search(words, said)
        assert match, said
        assert remedies
        for number, remedy in enumerate(remedies, 1):
            if isinstance(first, str):
                refusal, said = once(changed_line(first, remedy, match))
            else:
                refusal, said = attempt(changed_call(first, remedy, match))
            assert refusal is None, f"remedy {number}: {refusal}"
            assert not re.search(words, said), said

    return follow
