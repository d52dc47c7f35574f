from importlib import import_module
from pathlib import Path

import pytest

import lvm_lightning
from lvm_lightning import models
from lvm_lightning._registry import Registry
from lvm_lightning.core.reports.section import SECTIONS
from lvm_lightning.core.training.storage import MODULES
from lvm_lightning.errors import InputError
from lvm_lightning.gp.kernels import KERNELS, RBF
from lvm_lightning.kernels import Stationary
from lvm_lightning.models import PPCAModule


@pytest.mark.parametrize(
    ("base", "name", "owner"), [(Stationary, "rbf", "RBF"), (Stationary, "RBF", "RBF"), (PPCAModule, "fa", "Factor")]
)
def test_a_name_that_is_taken_is_refused_with_its_owner(base, name, owner):
    with pytest.raises(InputError, match=rf"belongs to lvm_lightning\S+{owner}.*another name"):
        type("Mine", (base,), {"name": name})
    assert KERNELS["rbf"] is RBF and MODULES["fa"].title == "Factor analysis"


def test_a_definition_that_is_run_again_replaces_itself_with_a_warning():
    registry, (first, second) = Registry("kernel"), [type("Mine", (), {}) for _ in range(2)]
    registry.add("mine", first)
    with pytest.warns(UserWarning, match="'mine' is defined again"):
        registry.add("mine", second)
    assert registry == {"mine": second}


def test_every_section_belongs_to_a_model_and_every_declared_one_exists():
    for file in Path(lvm_lightning.__file__).parent.glob("*/figures.py"):
        import_module(f"lvm_lightning.{file.parent.name}.figures")
    assert {name for module in MODULES.values() for name in module.report_sections} == SECTIONS.keys()


@pytest.mark.parametrize("name", models.__all__)
def test_a_model_has_at_most_five_of_our_classes_in_its_ancestry(name):
    assert len([base for base in getattr(models, name).__mro__ if base.__module__.startswith("lvm_lightning.")]) <= 5
