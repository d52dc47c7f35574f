import copy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from torch import nn

import lvm_lightning as lvm
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM = np.random.default_rng(0)
Z, BATCH = RANDOM.normal(size=(450, 1)), np.repeat([*"abc"], 150)
SIGNAL = Z * RANDOM.normal(size=16) + RANDOM.normal(0, 0.7, (3, 16)).repeat(150, 0)
REALS = SIGNAL + RANDOM.normal(0, 0.3, SIGNAL.shape)
OLD, NEW = slice(300), slice(300, None)
BRIEF = {"hidden": [8], "max_epochs": 3, "eval_samples": 8, "random_state": 0}
CASES = {
    "table": ({}, pd.DataFrame(np.where(RANDOM.random(REALS.shape) < 0.02, np.nan, REALS)).add_prefix("x")),
    "conditional prior": ({"prior": "conditional"}, REALS),
    "clusters": ({"prior": "stick_breaking"}, REALS),
    "pictures": ({"network": "conv", "prior": "vamp"}, REALS.reshape(-1, 1, 4, 4)),
    "counts": ({"likelihood": "poisson"}, scipy.sparse.csr_array(RANDOM.poisson(np.exp(SIGNAL / 2)))),
}


@pytest.mark.parametrize("name", CASES)
def test_the_old_levels_answers_stay_and_the_new_one_is_learned(name, tmp_path):
    options, x = CASES[name]
    given = pd.DataFrame({"batch": BATCH, "dose": np.sin(np.arange(450))})

    def answers(model):
        own = x[:40], given[:40]
        return [
            *model.transform(own[0], True, own[1]),
            model.score_samples(*own),
            model.reconstruct(*own),
            model.sample(5, 0, given[:5]),
        ]

    before = lvm.VAE(2, **BRIEF, **options).fit(x[OLD], condition=given[OLD])
    copy.deepcopy(before).extend(x[NEW], given[NEW]).save(tmp_path / "model.ckpt")
    after = lvm.load(tmp_path / "model.ckpt")
    for found, expected in zip(answers(after), answers(before), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-5)
    as_others = [before.score(x[NEW], condition=given[NEW].assign(batch=level)) for level in "ab"]
    assert after.score(x[NEW], condition=given[NEW]) > max(as_others)
    assert all(weight.requires_grad for weight in after.module_.parameters())


def test_a_later_batch_lands_where_its_rows_belong_and_more_can_follow():
    table = pd.DataFrame(REALS).add_prefix("x").assign(batch=BATCH)
    model = lvm.VAE(1, hidden=[32], lr=0.01, max_epochs=40, random_state=0).fit(table[OLD], condition="batch")
    line = np.polyfit(model.transform(table[OLD])[:, 0], Z[OLD, 0], 1)
    z = model.extend(table[NEW]).transform(table[NEW])
    assert np.sqrt(np.mean((np.polyval(line, z) - Z[NEW]) ** 2)) < 0.25
    model.set_params(max_epochs=1).extend(table[OLD].assign(batch="d"))
    np.testing.assert_allclose(model.transform(table[NEW]), z, atol=1e-5)
    with pytest.raises(InputError, match="no level of 'batch' that the model has not learned"):
        model.extend(table)


class Decoder(nn.Linear):
    def forward(self, z, condition):
        return super().forward(z)


def test_what_cannot_be_extended_is_refused():
    with pytest.raises(InputError, match="this model has none"):
        lvm.VAE(**BRIEF).fit(REALS).extend(REALS)
    with pytest.raises(InputError, match="your own decoder"):
        lvm.VAE(2, decoder=Decoder(2, 16), **BRIEF).fit(REALS[OLD], condition=BATCH[OLD]).extend(REALS, BATCH)
