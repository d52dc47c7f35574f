"""`help()` is enough to use a public class: it lists every parameter and attribute, and its example runs."""

import doctest
import inspect
import runpy
from pathlib import Path

import pandas as pd
import pytest
from sklearn.base import clone

import lvm_lightning as lvm
from lvm_lightning import bayesopt, dirichlet_process, distributions, functional, kernels, models
from lvm_lightning._docstrings import entries

from test_contract import MODELS, data_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROOT = Path(__file__).parents[1]
CLASSES = {name: getattr(space, name) for space in (lvm, models) for name in space.__all__ if name[0].isupper()}
WITH_EXAMPLES = CLASSES | {name: getattr(space, name) for space in (kernels, functional) for name in space.__all__}
WITH_EXAMPLES |= {"load": lvm.load, "estimator_for": lvm.estimator_for, "Levels": distributions.Levels}
WITH_EXAMPLES |= {"Optimizer": bayesopt.Optimizer, "minimize": bayesopt.minimize}
WITH_EXAMPLES |= {"dirichlet_process": dirichlet_process}


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs_with_that_name_alone(name, tmp_path, monkeypatch, little_patience):
    monkeypatch.chdir(tmp_path)
    subject, printed = WITH_EXAMPLES[name], []
    known = dict(vars(subject)) if inspect.ismodule(subject) else {name: subject, "__name__": "example"}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(subject), known, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=printed.append)
    assert attempted and not failed, "".join(printed)


@pytest.mark.parametrize("name", [*CLASSES, "Optimizer"])
def test_every_parameter_is_described_with_its_default(name):
    arguments, text = inspect.signature(WITH_EXAMPLES[name]).parameters, inspect.getdoc(WITH_EXAMPLES[name])
    assert set(list(entries("Parameters", WITH_EXAMPLES[name]))[: len(arguments)]) == set(arguments)
    for key, argument in arguments.items():
        line = next(line for line in text.splitlines() if line.startswith(f"{key} : "))
        assert argument.default is argument.empty or line.endswith(f", default={argument.default!r}")


@pytest.mark.parametrize("name", MODELS)
def test_the_described_attributes_are_those_of_a_fitted_model(name):
    model = clone(MODELS[name]).fit(*data_for(MODELS[name], pd.read_csv(ROOT / "tests/stored/rows.csv")))
    made_when_asked = {key for key, value in vars(type(model)).items() if isinstance(value, property)}
    assert entries("Attributes", type(model)).keys() - made_when_asked == {
        key for key in vars(model) if key.endswith("_")
    }
    assert all(hasattr(model.module_, key) for key in entries("Attributes", type(model.module_)))


@pytest.mark.parametrize("name", MODELS)
def test_a_config_has_its_modules_options_and_defaults(name, configure):
    options = inspect.signature(MODELS[name]._module_class()).parameters.values()
    defaults = {option.name: option.default for option in options}
    assert {
        key: value for key, value in configure("train", f"model={name}")["model"].items() if key[0] != "_"
    } == defaults


def test_the_page_of_options_is_up_to_date():
    page = runpy.run_path(str(ROOT / "scripts/options_page.py"))["page"]()
    assert (ROOT / "docs/options.md").read_text("utf-8") == page, "Run python scripts/options_page.py."
