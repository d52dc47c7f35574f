import gzip
import io

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError

COUNTS = np.random.default_rng(0).poisson(2, (24, 4))
GENES, DISTINCT = ["NA", "TBCE", "CD4", "TBCE"], ["NA", "TBCE", "CD4", "TBCE-1"]
BARCODES = [f"AC{i}-1" for i in range(24)]
CLUSTERS = np.arange(24) % 2
OF_COUNTS = Needs(counts=True, categories=True, conditions=True)


def tenx(folder, prefix="", packed=".gz", features="features", kinds=("Gene Expression",) * 4, barcodes=BARCODES):
    scipy.io.mmwrite(matrix := io.BytesIO(), scipy.sparse.coo_array(COUNTS.T))
    lines = [[f"ENSG{j}", gene, kinds[j]][: 2 if features == "genes" else 3] for j, gene in enumerate(GENES)]
    texts = {"barcodes.tsv": "\n".join(barcodes), f"{features}.tsv": "\n".join(map("\t".join, lines))}
    folder.mkdir(exist_ok=True)
    for name, contents in ({"matrix.mtx": matrix.getvalue()} | {n: t.encode() for n, t in texts.items()}).items():
        (folder / f"{prefix}{name}{packed}").write_bytes(gzip.compress(contents) if packed else contents)
    return str(folder)


def h5ad(path, matrices, genes=DISTINCT):
    """Write the layout that anndata documents. `matrices` has each one's place in the file."""

    def group(name, kind, parts, **attributes):
        file.require_group(name).attrs.update({"encoding-type": kind, **attributes})
        for key, values in parts.items():
            file[f"{name}/{key}"] = values

    with h5py.File(path, "w") as file:
        for place, matrix in matrices.items():
            if scipy.sparse.issparse(matrix):
                parts = {key: getattr(matrix, key) for key in ("data", "indices", "indptr")}
                group(place, f"{matrix.format}_matrix", parts, shape=matrix.shape)
            else:
                file[place] = matrix
        order = {"column-order": ["cluster", "age"]}
        group("obs", "dataframe", {"_index": BARCODES}, _index="_index", **order)
        group("obs/cluster", "categorical", {"codes": CLUSTERS, "categories": ["7", "10"]})
        group("obs/age", "nullable-integer", {"values": np.arange(24) % 5, "mask": np.arange(24) == 0})
        group("var", "dataframe", {"symbol": genes}, _index="symbol")
        group("raw/var", "dataframe", {"_index": list("abcd")}, _index="_index")
    return str(path)


@pytest.mark.parametrize("needs", [OF_COUNTS, Needs()], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    "write",
    [
        tenx,
        lambda path: tenx(path, packed="", features="genes"),
        lambda path: tenx(path, "GSM1_") + "/GSM1_matrix.mtx.gz",
        lambda path: h5ad(path.with_suffix(".h5ad"), {"X": scipy.sparse.csc_array(COUNTS)}),
        lambda path: h5ad(path.with_suffix(".h5ad"), {"X": COUNTS}, GENES),
    ],
    ids=["v3", "v2", "GEO", "sparse h5ad", "dense h5ad"],
)
def test_cells_are_rows_and_genes_have_their_names(tmp_path, write, needs):
    splits = table(needs, path=write(tmp_path / "cells"), id="barcode")
    np.testing.assert_array_equal(splits.train.rows, COUNTS)
    assert splits.schema.value_names == DISTINCT
    assert splits.train.keys["barcode"].tolist() == BARCODES


def test_a_large_matrix_stays_sparse(tmp_path, monkeypatch):
    monkeypatch.setattr("lvm_lightning.data.sparse.rows_held_dense", lambda width: 5)
    part = table(OF_COUNTS, path=h5ad(tmp_path / "t.h5ad", {"X": scipy.sparse.csr_array(COUNTS)})).train
    assert len(part) == 5 and scipy.sparse.issparse(part.stream.matrix)


def test_features_that_are_no_genes_are_fitted_only_by_name(tmp_path):
    path = tenx(tmp_path, kinds=["Gene Expression"] * 2 + ["Antibody Capture", "Gene Expression"])
    for needs in (OF_COUNTS, Needs()):
        np.testing.assert_array_equal(table(needs, path=path, drop="NA").train.rows, COUNTS[:, [1, 3]])
        np.testing.assert_array_equal(table(needs, path=path, columns=["CD4", "NA"]).train.rows, COUNTS[:, [2, 0]])


def test_a_row_table_is_matched_by_its_barcodes(tmp_path):
    about = pd.DataFrame({"cell": BARCODES, "batch": np.array(["a", "b"])[CLUSTERS]})[::-1]
    about.to_csv(tmp_path / "about.csv.gz", index=False)
    options = {"path": tenx(tmp_path), "row_table": str(tmp_path / "about.csv.gz"), "condition": "batch"}
    assert table(OF_COUNTS, **options).train.conditions[:, 0].tolist() == CLUSTERS.tolist()
    about[1:].to_csv(tmp_path / "about.csv.gz", index=False)
    with pytest.raises(InputError, match="no line for 'AC23-1'"):
        table(OF_COUNTS, **options)


def test_a_gzipped_table_is_held_to_the_limit_when_unpacked(tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 1000))
    monkeypatch.setattr("lvm_lightning.data.files.read.MAX_TEXT_BYTES", 2000)
    with pytest.raises(InputError, match="the limit is"):
        table(Needs(), path=str(tmp_path / "t.csv.gz"))


def test_mistakes_in_a_10x_folder_are_named(tmp_path):
    tenx(tmp_path, "A_")
    tenx(tmp_path, "B_", barcodes=BARCODES[1:])
    with pytest.raises(InputError, match="several matrices.*A_matrix.mtx.gz"):
        table(OF_COUNTS, path=str(tmp_path))
    with pytest.raises(InputError, match="4 features and 23 barcodes"):
        table(OF_COUNTS, path=str(tmp_path / "B_matrix.mtx.gz"))
    for name in ("B_matrix.mtx.gz", "A_features.tsv.gz"):
        (tmp_path / name).unlink()
    with pytest.raises(InputError, match="no A_features.tsv"):
        table(OF_COUNTS, path=str(tmp_path))


def test_a_resumed_fit_gets_a_10x_matrix_without_names_as_it_had_it(tmp_path):
    splits = table(Needs(counts=True, infers=False), path=tenx(tmp_path) + "/matrix.mtx.gz", transpose=True)
    assert splits.schema.value_names == ["x0", "x1", "x2", "x3"]


def test_a_model_of_counts_finds_the_layer_that_holds_them(tmp_path):
    logs = {"X": scipy.sparse.csr_array(np.log1p(COUNTS))}
    path = h5ad(tmp_path / "t.h5ad", logs | {"raw/X": COUNTS})
    splits = table(OF_COUNTS, path=path)
    np.testing.assert_array_equal(splits.train.rows, COUNTS)
    assert splits.schema.value_names == list("abcd") and "'raw' is read" in splits.notes[0]
    np.testing.assert_array_equal(table(Needs(), path=path).train.rows, np.log1p(COUNTS))
    h5ad(path, logs | {"layers/spliced": COUNTS, "layers/unspliced": COUNTS + 1})
    with pytest.raises(InputError, match="data.layer to one of .'spliced', 'unspliced'"):
        table(OF_COUNTS, path=path)
    np.testing.assert_array_equal(table(OF_COUNTS, path=path, layer="unspliced").train.rows, COUNTS + 1)
    with pytest.raises(InputError, match="holds no counts.*model=ppca"):
        table(OF_COUNTS, path=h5ad(path, logs))


def test_obs_gives_conditions_and_labels_and_new_genes_are_matched_by_name(tmp_path, run, predicted):
    path = h5ad(tmp_path / "t.h5ad", {"X": scipy.sparse.csr_array(COUNTS)})
    splits = table(OF_COUNTS, path=path, condition="cluster", label="age")
    assert splits.schema.conditions[0].categories == ("10", "7")
    assert splits.train.labels[:3].tolist() == ["(missing)", "1", "2"]
    model = "model=vae", "model.likelihood=poisson", "trainer.max_epochs=1", "report=false"
    folder, _ = run(*model, "data=table", f"data.path={path}", "data.condition=cluster")
    embedding = predicted(folder, "embed", path)
    assert embedding["barcode"].tolist() == BARCODES
    reordered = h5ad(tmp_path / "r.h5ad", {"X": COUNTS[:, ::-1]}, DISTINCT[::-1])
    pd.testing.assert_frame_equal(predicted(folder, "embed", reordered), embedding)
    of_one_cluster = predicted(folder, "embed", tenx(tmp_path / "tenx"), "condition=7")
    pd.testing.assert_frame_equal(of_one_cluster[CLUSTERS == 0], embedding[CLUSTERS == 0])
    np.testing.assert_array_equal(predicted(folder, "impute", path)[DISTINCT], COUNTS)
    with pytest.raises(InputError, match="no column 'CD4'"):
        predicted(folder, "embed", h5ad(reordered, {"X": COUNTS}, ["NA", "TBCE", "CD8", "TBCE-1"]))
