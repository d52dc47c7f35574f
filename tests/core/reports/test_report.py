import base64
import html
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lvm_lightning import PCA
from lvm_lightning.core.reports import common
from lvm_lightning.core.reports.section import as_pixels, style
from lvm_lightning.linear.component_figures import hinton

NAMES = {"length": "<script>alert(1)</script>", "mass": "体重 $x^{$ ${oops}", "sex": "=cmd()"}


@pytest.fixture(scope="module")
def finished(run, birds, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "birds.csv"
    birds.replace({"Dream": "_two\nlines\tand\x1b"}).rename(columns=NAMES).to_csv(path, index=False)
    table = ("data=table", f"data.path={path}", "data.id=ring", "data.label=island", "data.test_fraction=0.2")
    return run("model=vae", "trainer.max_epochs=3", "model.hidden=[8]", *table)


def test_the_page_is_self_contained_and_names_stay_text(finished):
    folder, metrics = finished
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and all(html.escape(name) in page for name in NAMES.values())
    assert "did not converge" in page and f"{metrics['test/log_likelihood']:.3f}" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 4 and all(source.startswith("data:image/svg") for source in sources)
    drawn = [
        text for source in sources for text in ElementTree.fromstring(base64.b64decode(source.split(",")[1])).itertext()
    ]
    assert {*NAMES.values(), "_two lines and"} <= set(drawn)


def test_the_same_figures_and_tables_go_to_tensorboard_and_results(finished, birds):
    folder, _ = finished
    images = EventAccumulator(str(folder)).Reload().Tags()["images"]
    assert set(images) == {"embedding", "kl_by_dimension", "marginals", "training"}
    assert len(next(folder.rglob("metadata.tsv")).read_text(encoding="utf-8").split("\n")) == 1 + len(birds) + 1
    embedding = pd.read_csv(folder / "results" / "embedding.csv", dtype={"ring": str})
    assert embedding["ring"].tolist() == birds["ring"].tolist()
    assert pd.read_csv(folder / "results" / "columns.csv")["column"].tolist()[-1] == "'=cmd()"


def test_a_wide_name_is_not_cut_off():
    with style():
        pixels = as_pixels(hinton(np.ones((13, 3)), ["W" * 28] * 13, ["z1", "z2", "z3"]))
    assert pixels[:, :3].min() == 255 > pixels.min()


def test_a_figure_of_some_rows_shows_groups_that_take_turns():
    x = np.random.default_rng(0).normal(size=(4000, 2)) + 9 * (np.arange(4000) % 2)[:, None]
    model = PCA(2).fit(x)
    figure = common.embedding(model.module_, model._splits(x, model.module_.needs)[0]).picture
    across = figure.axes[0].collections[0].get_offsets()[:, 0]
    assert len(across) == 2000 and (across > 0).mean() == pytest.approx(0.5, abs=0.01)


def test_a_wide_table_shuffles_only_its_likeliest_inputs(run, tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 130))
    np.save(tmp_path / "wide.npy", np.column_stack([x, 3 * x[:, 120] + x[:, 7]]))
    folder, _ = run("model=bayesian_linear", "data=table", f"data.path={tmp_path}/wide.npy", "data.target=x130")
    relevance = pd.read_csv(folder / "results" / "relevance.csv")
    assert len(relevance) == 100 and list(relevance["input"][:2]) == ["x120", "x7"]
    assert relevance["relevance"][0] == pytest.approx(3 * 2**0.5, rel=0.1)


def test_a_mixture_of_images_has_a_report(run):
    folder, metrics = run("model=finite_mixture", "data=digits", "model.covariance=diagonal", "model.max_iter=3")
    assert pd.read_csv(folder / "results" / "profiles.csv").shape == (64, 1 + 2 * metrics["n_clusters"])
