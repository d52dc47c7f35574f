"""An error stays short whatever the size of its input, and still names its cause and its remedy."""

import pickle
import re
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import nn

from lvm_lightning import PCA, PPCA, VAE, FactorAnalysis, GPRegressor, StateSpaceModel, load
from lvm_lightning.bayesopt import Categorical, Optimizer
from lvm_lightning.errors import InputError

from .following import rows
from .samples import KIND, MIXED, SERIES, TABLE, N, Y, fit, fitted, use, with_cell

MOST = 1000  # characters
ESSAY = "It was a long answer, and it's not over. " * 200
NAMES = [f"gene_{j}" for j in range(2000)]
QUESTIONS = [f"Q{j} " + "How much do you agree with the following statement? " * 4 + "Choose one" for j in range(40)]
SURVEY = pd.DataFrame(np.random.default_rng(0).normal(size=(N, 40)), columns=QUESTIONS)
ANSWERS = TABLE.assign(e=[f"{j % 12}. {ESSAY[:400]}" for j in range(N)])
DEEP = nn.Sequential(*[nn.Linear(3, 3) for _ in range(100)])
gp = partial(fit, GPRegressor, y=Y)


def other_weights(path):
    fitted("vae").save(path)
    stored = torch.load(path, weights_only=True)
    stored["state_dict"] |= {f"encoder.layer_{j}.weight": torch.zeros(1) for j in range(300)}
    torch.save(stored, path)


def with_another_decoder():
    def decoder(width):
        return nn.Sequential(nn.Linear(1, width), *[nn.Linear(width, width) for _ in range(20)], nn.Linear(width, 4))

    fit(VAE, decoder=decoder(2))().save("own.ckpt")
    load("own.ckpt", decoder=decoder(3))


FILES = {
    "survey.csv": SURVEY,
    "essay.csv": with_cell(TABLE, "a", ESSAY),
    "same_names.csv": "\n".join([",".join(["x"] * 2000), ",".join(["1"] * 2000)]),
    "long_name.csv": with_cell(TABLE, "a", "lost").rename(columns={"a": ESSAY.strip()}),
    "other_weights.ckpt": other_weights,
    "space.yaml": f"x: [{', '.join(NAMES)}]",
    "trials.csv": "x,y\nunknown,1\n",
}


@rows(
    ("train data.path=survey.csv data.drop=age", r"no column 'age', which data.drop needs. Its columns: 'Q0 How"),
    ("train data.path=essay.csv", r"row 7, column 'a': .It was a long.* stands among numbers. Correct it"),
    ("train data.path=long_name.csv", r"row 7, column .It was a long.* 'lost' stands among numbers. Correct it"),
    ("train data.path=same_names.csv", r"columns 1.* are all named 'x'. Rename them"),
    (
        f"train model=fa model.rotation=[{','.join(NAMES[:300])}]",
        r"model.rotation cannot be \['gene_0'.*: it should be",
    ),
    (f"train report=[{','.join(NAMES[:300])}]", r"report cannot be \['gene_0'.*: it should be true or false"),
    ("predict checkpoint=other_weights.ckpt input=mixed.csv", r"other_weights.ckpt do not fit this model.*layer_0"),
    ("optimize", r"row 2, column 'x': 'unknown' is not one of .*gene_0.*; correct it, or change the space"),
    (with_another_decoder, r"own.ckpt do not fit this model.*size mismatch for decoder.0.weight"),
    (fit(VAE, likelihood=NAMES), r"likelihood cannot be \['gene_0'.*: it should be"),
    (fit(VAE, lr=DEEP), r"lr cannot be Sequential.*: it should be"),
    (fit(PPCA, np.ones(900) / 3), r"got 1D array.*Reshape your data"),
    (use("ppca", "inverse_transform", Z=np.ones(900) / 3), r"got 1D array.*Reshape your data"),
    (fit(PPCA, inference=DEEP), r"inference cannot be Sequential.*: it should be 'exact' or 'amortized'"),
    (fit(PPCA, encoder=DEEP), r"encoder=Sequential.* applies only to inference=.*; leave it out"),
    (fit(PPCA, n_components=np.ones((30, 30)) / 3), r"n_components cannot be array.*: it should be"),
    (fit(PPCA, n_components=SURVEY.to_dict()), r"n_components cannot be \{.*: it should be"),
    (fit(PCA, SURVEY.map(lambda cell: f"x{cell}")), r"no column to model .* 'Q0 How.* takes numbers only"),
    (fit(FactorAnalysis, ANSWERS, column_types={"e": "ordinal"}), r"'e' is text, whose order .*, as in column_types="),
    (fit(FactorAnalysis, SURVEY, pattern={"f": ["age", *QUESTIONS]}), r"no column 'age'"),
    (gp(SURVEY, kernel="rbf(columns=[age])"), r"names the column 'age', and the inputs are .?Q0 How"),
    (gp(kernel=f"rbf({NAMES})"), r"kernel cannot be .rbf.* is no kernel; use names"),
    (gp(noise_variance=ESSAY), r"noise_variance cannot be .It was a long"),
    (fit(StateSpaceModel, SERIES, time=ESSAY), r"X has no column .It was a long.* which time needs"),
    (
        use("vae", "transform", X=with_cell(MIXED, "kind", ESSAY)),
        r"row 5, column 'kind': .It was .* has not seen.*use one",
    ),
    (
        lambda: fit(VAE, ANSWERS, column_types={"e": "categorical"})().transform(ANSWERS.assign(e=KIND)),
        r"column 'e': 'low' is a category that the model has not seen. The model knows .0. It was.*; use one",
    ),
    (lambda: Categorical([*NAMES, "GENE_7"]), r"'gene_7' and 'GENE_7' are the same but for spelling; name them apart"),
    (lambda: Categorical([*NAMES, ""]), r"choice '' must be"),
    (lambda: Optimizer({"x": np.ones((30, 30)) / 3}), r"x is array.*; give a Real"),
    (lambda: Optimizer(dict.fromkeys(NAMES, (0, 1))).tell(dict.fromkeys(NAMES[:-1], 0), 1), r"lack 'gene_1999'"),
    (
        lambda: Optimizer({"x": (0, 1)}).tell({"x": 0}, NAMES),
        r"must be one number, or None for a failure, not \['gene_0'",
    ),
    (lambda: Optimizer(dict.fromkeys([*NAMES, "value"], (0, 1)), log="new.csv"), r"named 'value'; rename a parameter"),
)
def test_an_error_does_not_grow_with_its_input(attempt, row):
    what, words = row
    refusal, said = attempt(what)
    assert refusal is not None
    assert len(said) <= MOST
    assert re.search(words, said, re.DOTALL), said


def test_a_message_of_ordinary_length_keeps_a_long_name_whole(attempt):
    said = attempt(fit(PCA, SURVEY.iloc[:, :2], column_types={QUESTIONS[0]: "categorical"}))[1]
    assert f"column_types={{{QUESTIONS[0]!r}: 'categorical'}} cannot be used" in said


def test_a_warning_counts_the_long_names_that_it_does_not_list(attempt):
    said = attempt(fit(PPCA, np.exp(3 * pd.concat([SURVEY, SURVEY / 2, -SURVEY])), n_components=1))[1]
    assert re.search(r"logarithms: (Q\d+ [^,]* Choose one(, )?){2} and \d+ more", said), said


def test_an_error_from_another_process_is_as_short():
    said = str(pickle.loads(pickle.dumps(InputError(f"The cause {ESSAY}; the remedy."))))
    assert len(said) <= MOST and said.startswith("The cause") and said.endswith("the remedy.")
