"""The remedies of messages about a run's options, resuming it, and predict.py."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from PIL import Image

from .following import rows
from .samples import COUNTS, IMAGES, MIXED, TABLE, fitted, with_cell

VAE = "train model=vae"
RESUME = f"{VAE} trainer.max_epochs=3 ckpt_path=two_epochs/last.ckpt"
EMBED = "predict input=clean.csv"
OF_IMAGES = "predict checkpoint=of_images.ckpt input=images.npy"
FILL = f"{OF_IMAGES} task=impute output=out.npy"
CONDITIONAL = "predict checkpoint=conditional.ckpt"
DRIVEN = "predict checkpoint=driven.ckpt task=forecast"
AHEAD = pd.DataFrame({"t": [25, 26, 27], "b": [0.1, 0.2, 0.3]})
OWN_DATA = "data=digits data._target_=own_code.Rows"
TIMER = "_target_:lightning.pytorch.callbacks.Timer"
OWN_PRIOR = "model.prior={_target_:own_code.Wide,size:1}"

FILES = {
    "two_epochs": f"{VAE} trainer.max_epochs=2",
    "own_prior": f"{VAE} {OWN_PRIOR}",
    "with_sgd": f"{VAE} model.optimizer={{_target_:torch.optim.SGD,lr:0.01}}",
    "own_prior.yaml": "model: {_target_: lvm_lightning.models.VAEModule, prior: {_target_: own_code.Wide, size: 1}}",
    "held_out": "train model=kde data.test_fraction=0.2",
    "all_rows": "train model=kde",
    "no_runs": {},
    "bad_record": {"run.json": "{"},
    "pca.yaml": "model: {_target_: lvm_lightning.models.PCAModule}",
    "gaps.csv": with_cell(TABLE, "a", None),
    "word.csv": with_cell(TABLE, "a", "lost"),
    "new_kind.csv": with_cell(MIXED, "kind", "middle"),
    "no_kind.csv": with_cell(MIXED, "kind", None),
    "points.csv": lambda path: pd.DataFrame({fitted("ppca").get_feature_names_out()[0]: [0.5, 1]}).to_csv(path),
    "gappy_points.csv": lambda path: pd.DataFrame({fitted("ppca").get_feature_names_out()[0]: [0.5, None]}).to_csv(
        path
    ),
    "parts": {"1.parquet": TABLE},
    "transposed.npz": scipy.sparse.csr_array(COUNTS.T),
    "hole.npy": np.eye(4),
    "hole.png": Image.fromarray(255 * np.eye(4, dtype="u1")),
    "no_hole.npy": np.zeros((4, 4)),
    "small_hole.npy": np.eye(3),
    "holed.npy": np.where(np.eye(4), np.nan, IMAGES / 255),
    "small.npy": IMAGES[..., :3],
    "ahead.csv": AHEAD,
    "one_ahead.csv": AHEAD[:1],
    "long_cell.csv": MIXED[:2].assign(note="x" * 40_000),
}


@rows(
    (f"{VAE} +latent_dim=2", r"did you mean (model.latent_dim) or", r"-+latent_dim \1=2"),
    (f"{VAE} +max_epochs=2", r"or (trainer.max_epochs)\?", r"-+max_epochs \1=2"),
    ("train +trainer.seed=1", r"takes logger, callbacks, (seed), ", r"-+trainer.seed \1=1"),
    ("train report=maybe", "it should be true or (false)", r"report=\1"),
    ("train +model.depth=2", "(model.depth) is not an option; remove it", r"-+\1"),
    ("train model=fa model.rotation=best", r"(model.rotation) cannot be 'best': it should be '(\w+)'", r"\1=\2"),
    ("train ~model._target_", r"as in (model._target_)=my_file.MyClass", r"-~\1 \1=lvm_lightning.models.PCAModule"),
    (
        f"{VAE} model._target_=absent.Model",
        "must be in the working folder, on PYTHONPATH or installed",
        "model._target_=own_code.Penalized",
    ),
    (
        f"{VAE} model._target_=torch.nn.Identity",
        "must extend GradientModule or EMModule",
        "model._target_=own_code.Penalized",
    ),
    ("train +trainer.strategy=fsdp", "use ddp, or leave it out", "-+trainer.strategy"),
    ("train +trainer.gradient_clip_val=1", "leave out (gradient_clip_val)", r"-+trainer.\1"),
    (f"{VAE} trainer.precision=bf16-true", r"use (\S+) or (\S+)\.", r"trainer.precision=\1", r"trainer.precision=\2"),
    ("train data._target_=torch.nn.Identity", "must give a LightningDataModule", "-data._target_"),
    (f"train model=kalman {OWN_DATA}", r"cannot read them from Rows; use data=table", "-data -data._target_"),
    ("train model=kde trainer.devices=2", "use one device", "trainer.devices=1"),
    (
        "train data.batch_size=4 +trainer.limit_train_batches=0",
        "raise max_steps, max_time or (limit_train_batches)",
        r"+trainer.\1=1.0",
    ),
    (
        "train +data.transform={_target_:torch.nn.Identity}",
        "(data.transform) augments images .*; leave it out",
        r"-+\1",
    ),
    (
        f"{VAE} model.prior=stick_breaking callbacks=ema",
        "leave weight averaging out",
        "-callbacks",
    ),
    (
        f"{VAE} model.prior_components=3",
        "(prior_components)=3 applies only to (prior=mixture).*leave it out",
        r"-model.\1",
        r"model.\2",
    ),
    (
        "train +callbacks.own={_target_:torch.nn.Identity}",
        "must give a Lightning Callback",
        f"+callbacks.own={{{TIMER}}}",
    ),
    (
        f"train +callbacks.own={{{TIMER},depth:1}}",
        r"and remove one with (~callbacks.own).<name>",
        r"\1.depth",
    ),
)
def test_a_runs_options(follow, row):
    follow(row)


@rows(
    (f"{RESUME} ckpt_path=two_epochs", "a run's folder holds model.ckpt and (last.ckpt)", r"ckpt_path=two_epochs/\1"),
    (f"{RESUME} ckpt_path=two_epochs/model.ckpt", r"resume from the run's (last.ckpt)", r"ckpt_path=two_epochs/\1"),
    (f"{RESUME} trainer.max_epochs=1", "raise (trainer.max_epochs)", r"\1=3"),
    (f"{RESUME} data.drop=a", "resume it with that run's data options", "-data.drop"),
    (f"{RESUME} model.latent_dim=2 model.hidden=[3,3]", r"other options; resume it with (.*)\.", r"\1"),
    (f"{RESUME} model=amortized_fa", r"use it with (model=\w+)", r"\1"),
    (f"{RESUME} {OWN_PRIOR}", "leave that out, or fit again", "-model.prior", "-ckpt_path"),
    (
        f"{RESUME} ckpt_path=with_sgd/last.ckpt",
        "resume it with that",
        "model.optimizer={_target_:torch.optim.SGD,lr:0.01}",
    ),
    (f"{EMBED} checkpoint=own_prior/model.ckpt", "holds no code.*(config)=", r"\1=own_prior.yaml"),
    (f"{RESUME} ckpt_path=own_prior/last.ckpt", "to resume, give train.py model.prior again", OWN_PRIOR),
    (
        f"{EMBED} checkpoint=own_prior/model.ckpt config=clean.csv",
        "give the run's .hydra/config.yaml",
        "config=own_prior.yaml",
    ),
    (f"{EMBED} checkpoint=own_prior/model.ckpt config=pca.yaml", "give its run's own", "config=own_prior.yaml"),
)
def test_checkpoints(follow, row):
    follow(row)


@rows(
    (f"{EMBED} task=forecast", r"It can: (\w+)", r"task=\1"),
    ("predict", r"needs (input)=<file>", r"\1=clean.csv"),
    (f"{EMBED} task=sample", r"takes no (input); set (n)=<rows>", r"-\1 \2=3"),
    (f"{EMBED} data.sheet=one", "(data.sheet) does not apply .*; leave it out", r"-\1"),
    (f"{EMBED} cluster=1", "(cluster) applies only .*; leave it out", r"-\1"),
    (f"{EMBED} draws=2", "(draws) applies only to (task=impute).*; leave it out", r"-\1", r"\2"),
    (f"{EMBED} steps=3", "(steps) applies only to .*; leave it out", r"-\1"),
    ("predict task=sample mask=hole.npy", "(mask) does not apply to .*; leave it out", r"-\1"),
    (f"{EMBED} task=impute mask=hole.npy", "in a table, leave the cells empty", "-mask input=gaps.csv"),
    (f"{EMBED} data.transpose=true", "leave them out", "-data.transpose"),
    (f"{EMBED} output=out.doc", r"must end in one of (\S+),.* (\S+)\.$", r"output=out\1", r"output=out\2"),
    (f"{EMBED} output=clean.csv", "choose another name", "output=other.csv"),
    ("predict input=parts output=parts/2.parquet", "choose another folder", "output=2.parquet"),
    (
        "predict checkpoint=vae.ckpt task=sample output=out.npy",
        r"write (\.csv) or (\.parquet)",
        r"output=out\1",
        r"output=out\2",
    ),
    ("predict task=decode input=gappy_points.csv", "needs every latent value; fill it in", "input=points.csv"),
    ("predict input=word.csv", r"Correct it, or list it in (data.missing)", "input=clean.csv", r"\1=[lost]"),
    (
        "predict checkpoint=vae.ckpt input=new_kind.csv",
        "use one, or leave the cell empty",
        "input=mixed.csv",
        "input=no_kind.csv",
    ),
    ("predict checkpoint=of_counts.ckpt input=transposed.npz", "check (data.transpose)", r"\1=true"),
    (
        "predict checkpoint=vae.ckpt task=impute input=long_cell.csv output=out.xlsx",
        r"too long for a sheet; write (\.csv)",
        r"output=out\1",
    ),
    ("predict task=sample n=100000000000", "draw fewer at a time", "n=3"),
    (f"{EMBED} condition=low", "leave (condition) out", r"-\1"),
    (f"{CONDITIONAL} input=clean.csv", "give ('.*)<value>(.*'), or that column", r"\1low\2", "input=mixed.csv"),
    (
        f"{CONDITIONAL} input=mixed.csv condition=low",
        r"leave (condition) out, or redraw with (task=\w+)",
        r"-\1",
        r"\2",
    ),
    (f"{CONDITIONAL} input=clean.csv condition={{sort:low}}", r"conditions are \W*(\w+)", r"condition={\1:low}"),
    (f"{CONDITIONAL} input=new_kind.csv", "use one, or fit again with rows that have it", "input=mixed.csv"),
    (
        FILL,
        r"give (mask)=<picture or .npy>, or a .npy input with NaN",
        r"\1=hole.png",
        r"\1=hole.npy",
        "input=holed.npy",
    ),
    (f"{FILL} mask=no_hole.npy", "make the holes white, or in a .npy 1", "mask=hole.png", "mask=hole.npy"),
    (f"{FILL} mask=small_hole.npy", r"it must be \(4, 4\)", "mask=hole.npy"),
    (
        f"{OF_IMAGES} input=clean.csv",
        "is not a folder of them, a TIFF or a .npy file",
        "input=pictures",
        "input=images.npy",
    ),
    (f"{OF_IMAGES} input=small.npy", r"the model takes \(images, 1, 4, 4\)", "input=images.npy"),
    ("predict checkpoint=deep_gp.ckpt task=score input=images.npy", r"use (task=predict)", r"\1"),
    (f"{DRIVEN} steps=3", "to predict.py as rows of the input file that have no target", "input=ahead.csv"),
    (f"{DRIVEN} steps=3 input=one_ahead.csv", "forecast fewer", "steps=1"),
    (f"{DRIVEN} steps=2 input=one_ahead.csv", "add that row, or forecast fewer steps", "input=ahead.csv", "steps=1"),
)
def test_predict(follow, row):
    follow(row)


@rows(
    ("compare absent", "give a sweep's folder, or the folders of runs", "-absent held_out"),
    ("compare no_runs", "holds no run; train.py leaves them", "-no_runs held_out"),
    ("compare all_rows", "no held-out rows; set data.test_fraction", "-all_rows held_out"),
    ("compare held_out bad_record", "move its folder away", "-bad_record"),
)
def test_compare(follow, row):
    follow(row)


def test_a_machine_without_a_gpu(follow, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    follow(("train trainer.accelerator=cuda", "finds none; use the CPU", "trainer.accelerator=cpu"))


@pytest.mark.parametrize("name", ["day", "null", "True", "it's", 'size, "net" (é)', "cost ${a}"])
def test_the_option_for_a_column_can_be_pasted_into_a_shell(attempt, configure, tmp_path, name):
    TABLE.assign(**{name: pd.date_range("2020", periods=len(TABLE))}).to_csv(tmp_path / "dates.csv", index=False)
    said = attempt(f"train data.path={tmp_path.as_posix()}/dates.csv")[1]
    option = shlex.split(re.search("dates; ('.*') models them", said)[1])
    assert configure("train", "data=table", "data.path=dates.csv", *option)["data"]["date"] == [name]


def test_a_missing_option_is_given_as_shown(configure):
    with pytest.raises(ValueError, match=r"as in data\.path=\.\.\."):
        configure("train", "data=table")
    assert configure("train", "data=table", "data.path=a.csv")["data"]["path"] == "a.csv"


def test_a_name_with_an_interpolation_is_escaped_as_shown(configure):
    with pytest.raises(ValueError, match=r"write it as \\\$\{"):
        configure("train", "data=table", "data.path='${a}.csv'")
    assert configure("train", "data=table", r"data.path='\${a}.csv'")["data"]["path"] == "${a}.csv"
