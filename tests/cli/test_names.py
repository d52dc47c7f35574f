"""A name or a level that looks like a number, a boolean or null stays as it was typed."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import lvm_lightning as lvm
from lvm_lightning.cli import optimize, predict, train
from lvm_lightning.cli.hydra_app import plain
from lvm_lightning.cli.names import as_typed
from lvm_lightning.cli.sweep_space import fixed_and_searched

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ["1.1", "1.10", "007", "1e3", "1000.0", "1_000", "+5", "true", "False", "null", "nan", "2024"]
QUICK = (
    "data=table",
    "data.path=t.csv",
    "data.header_row=1",
    "report=false",
    "logger=none",
    "trainer.enable_progress_bar=false",
)


def parsed(override):
    """Return the value that a job gets, and that its stored config gives again."""
    line = OverridesParser.create().parse_override(as_typed(override))
    again = OverridesParser.create().parse_override(f"{line.get_key_element()}={line.get_value_element_as_str()}")
    assert as_typed(as_typed(override)) == as_typed(override) and again.value() == line.value()
    OmegaConf.update(config := OmegaConf.create(), line.key_or_group, line.value())
    value = plain(OmegaConf.create(OmegaConf.to_yaml(config)))
    for key in line.key_or_group.split("."):
        value = value[key]
    return value


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_spelling_in_every_place(name):
    assert name == "null" or str(parsed(f"data.id={name}")) == str(parsed(f"condition={name}")) == name
    assert list(map(str, parsed(f"data.drop=[a, {name}]"))) == ["a", name]
    for option in ("+model.pattern", "data.ordinal"):
        ((key, (value,)),) = parsed(f"{option}={{{name}:[{name}]}}").items()
        assert key == str(value) == name
    assert (
        str(parsed(f"condition={{{name}:{name}}}")[name]) == str(parsed(f"+data={{drop:[{name}]}}")["drop"][0]) == name
    )
    assert parsed(f"constraints={{{name}:{{high:1.10}}}}") == {name: {"high": 1.1}}


def test_other_values_keep_their_meaning():
    for override in (
        *("model.lr=1e-3", "data.id=null", "data.ordinal=true", "data.ordinal={q:null}", "data.missing=[-999]"),
        *("data.id=${seed}", "data.id=range(1_0,20)", "~data.id", "--multirun", "data.id=[", "data.id="),
    ):
        assert as_typed(override) == override


def test_the_gp_sweeper_chooses_among_the_names():
    fixed, space = fixed_and_searched(["data.id=1e3", "data.label=choice(1.1,1.10)"], None)
    assert [str(parsed(f"data.label={choice}")) for choice in space["data.label"].choices] == ["1.1", "1.10"]
    assert parsed(fixed[0]) == "1e3"


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(40, 1)) + generator.normal(size=(40, 5)), columns=["a", *NAMES[:4]])
    frame.to_csv("t.csv", index=False)
    return frame


@pytest.fixture
def call(monkeypatch):
    """Run a command in this process, and leave its garbage collector and logging alone."""

    def call(program, *arguments):
        monkeypatch.setattr("gc.freeze", lambda: None)
        monkeypatch.setattr("hydra.core.utils.configure_log", lambda *_: None)
        monkeypatch.setattr("hydra._internal.hydra.configure_log", lambda *_: None)
        monkeypatch.setattr("sys.argv", ["lvm", *arguments])
        program.main()

    return call


def test_a_sweep_and_its_stored_config_fit_the_named_columns(frame, call):
    pattern = "+model.pattern={1.10:[a,007,1e3,1.10]},{1.1:[a,007,1e3,1.1]}"
    call(train, "-m", "model=fa", *QUICK, "model.parameter_uncertainty=false", pattern, "hydra.sweep.dir=1.10")
    call(train, f"--config-path={Path.cwd()}/1.10/0/.hydra", "--config-name=config", "hydra.run.dir=again")
    for folder, name in (("1.10/0", "1.10"), ("1.10/1", "1.1"), ("again", "1.10")):
        model = lvm.load(f"{folder}/model.ckpt")
        assert model.pattern == {name: ["a", "007", "1e3", name]} and name in model.module_.schema.value_names
        assert list(json.loads(Path(folder, "run.json").read_text())["settings"]["model"]["pattern"]) == [name]


def test_a_name_that_a_config_file_would_respell_needs_quotes(frame, call):
    (path := Path("mine/experiment/drop.yaml")).parent.mkdir(parents=True)
    arguments = "--config-dir=mine", "experiment=drop", "model=pca", *QUICK
    path.write_text("# @package _global_\ndata:\n  missing: [-9.90]\n  drop: [1.10]")
    with pytest.raises(SystemExit, match=r'drop.yaml, line 4: YAML reads 1.10 as the number 1.1; .* as "1.10"'):
        call(train, *arguments, "hydra.run.dir=refused")
    path.write_text(path.read_text().replace("1.10", '"1.10"'))
    call(train, *arguments, "hydra.run.dir=run")
    assert list(lvm.load("run/model.ckpt").module_.schema.skipped) == ["1.10"]


def test_predict_takes_the_typed_level_or_number(frame, call):
    frame = frame.assign(
        version=["1.1", "1.10", "1", "1.0"] * 10, batch=[1, 1000] * 20, dose=np.linspace(0.5, 2000, 40)
    )
    model = lvm.VAE(1, hidden=[4], max_epochs=1, column_types={"version": "categorical"})
    model.fit(frame, condition=["version", "batch", "dose"]).save("m.ckpt")
    for version in ("1.10", "1.0"):
        condition = f"condition={{version:{version},batch:1e3,dose:1_000}}"
        call(predict, "checkpoint=m.ckpt", "task=sample", "n=1", condition, "output=o.parquet")
        assert pd.read_parquet("o.parquet").iloc[0, :3].tolist() == [version, 1000, 1000]


def test_ordinal_levels_may_be_spelled_as_the_file_spells_them(frame, configure):
    from lvm_lightning.cli.assembly import data_from, model_from

    frame.assign(q=["0.50", "1.00", "1.50", "1.00"] * 10).to_csv("t.csv", index=False)
    settings = configure("train", "model=vae", *QUICK, as_typed("data.ordinal={q:[1.50,1.00,0.50]}"))
    splits = data_from(settings["data"], model_from(settings["model"]))[0]
    assert splits.schema.columns[-1].categories == (1.5, 1, 0.5)


def test_optimize_takes_the_typed_columns(frame, call):
    Path("space.yaml").write_text("x: {low: 0, high: 1}")
    names = "objective=1.10", "constraints={1e3:{high:2}}"
    call(optimize, "space=space.yaml", "experiments=runs.csv", "goal=maximize", "data.header_row=1", *names)
    assert list(pd.read_csv("runs.csv"))[:3] == ["x", "1.10", "1e3"]
