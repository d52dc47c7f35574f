"""What conditions, the stick-breaking prior, count likelihoods and holes achieve, each beside a plain baseline.

python scripts/benchmarks/deep.py conditions clusters counts memory reuters
python scripts/benchmarks/deep.py holes anomalies fashion --fashion <folder with the four .gz files>
"""

import argparse
import time
import warnings
from pathlib import Path

import harness
import numpy as np
import scipy.sparse
import torch
from hydra import compose, initialize_config_dir
from scipy import optimize, stats
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score, roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

from lvm_lightning import VAE, load
from lvm_lightning.cli.hydra_app import CONFIGS, plain
from lvm_lightning.cli.run import train
from lvm_lightning.core.reports.images import picture_grid
from lvm_lightning.core.training.fit import fit
from lvm_lightning.data.images import digits, torchvision_images
from lvm_lightning.models import VAEModule


def conditions() -> None:
    images, labels = load_digits().images / 16, load_digits().target
    judge, wanted = SVC().fit(images.reshape(-1, 64), labels), np.arange(2000) % 10
    for seed in range(3):
        drawn = (
            VAE(likelihood="gaussian", random_state=seed).fit(images, condition=labels).sample(2000, condition=wanted)
        )
        print(f"Digits drawn for a label, as an SVM judges them: {judge.score(drawn.reshape(-1, 64), wanted):.3f}")
    random = np.random.default_rng(0)
    group, batch = random.integers(4, size=3000), random.integers(3, size=3000)
    z = 2 * random.normal(size=(4, 3))[group] + 0.5 * random.normal(size=(3000, 3))
    x = (
        z @ random.normal(size=(3, 20)) * random.uniform(0.7, 1.3, (3, 20))[batch]
        + 2 * random.normal(size=(3, 20))[batch]
    )
    x += 0.5 * random.normal(size=x.shape)
    for name, condition in {"without the condition": None, "with it": batch}.items():
        z = VAE(random_state=0).fit_transform(x, condition=condition)
        for judge in (LogisticRegression(max_iter=1000), RandomForestClassifier(random_state=0)):
            of_batch, of_group = (cross_val_score(judge, z, y, cv=3).mean() for y in (batch, group))
            print(f"{name}, {type(judge).__name__}: batch {of_batch:.3f} (chance 0.333), group {of_group:.3f}")


def clusters() -> None:
    splits = digits(VAEModule.needs)
    rows = torch.cat([part.rows for part in splits.parts.values()])
    labels = np.concatenate([part.labels for part in splits.parts.values()])
    for seed in range(5):
        ours, standard = (
            VAEModule(latent_dim=10, likelihood="gaussian", prior=p) for p in ("stick_breaking", "standard")
        )
        fit(ours, splits, seed=seed), fit(standard, splits, seed=seed)
        nmi = normalized_mutual_info_score(labels, ours.cluster_probabilities(rows).argmax(1))
        scores = " against ".join(f"{m.log_likelihood(splits.parts['test'].rows).mean():.2f}" for m in (ours, standard))
        print(f"Digits: NMI {nmi:.3f}, {ours.n_clusters} clusters, test log-likelihood {scores}", flush=True)
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 4)) @ random.normal(size=(4, 12)) + 0.3 * random.normal(size=(2000, 12))
    found = [VAE(10, prior="stick_breaking", random_state=seed).fit(x).n_clusters_ for seed in range(3)]
    print(f"Clusters in data from one Gaussian: {found}")


def simulated_counts(rows: int, columns: int, depth: float, seed: int = 0) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Six groups, in each of which a tenth of the columns differ. Depths span a factor of 15."""
    random = np.random.default_rng(seed)
    changes = random.normal(size=(6, columns)) * (random.random((6, columns)) < 0.1)
    shares = np.exp(random.normal(size=columns) + changes)
    shares, group, blocks = shares / shares.sum(1, keepdims=True), random.integers(6, size=rows), []
    for own in np.array_split(group, max(1, rows * columns // 10**7)):
        mean = depth * 15 ** random.uniform(-0.5, 0.5, (len(own), 1)) * shares[own]
        blocks.append(scipy.sparse.csr_array(random.negative_binomial(3, 3 / (3 + mean)).astype(np.float32)))
    return scipy.sparse.vstack(blocks), group


def counts() -> None:
    x, group = simulated_counts(3000, 1000, 2000)
    for likelihood in ("negative_binomial", "poisson"):
        z = VAE(10, likelihood=likelihood, random_state=0).fit_transform(x)
        index = adjusted_rand_score(group, KMeans(6, n_init=10, random_state=0).fit_predict(z))
        with_depth = abs(np.corrcoef(z[:, z.var(0).argmax()], np.log(x.sum(1)))[0, 1])
        print(f"{likelihood}: adjusted Rand index {index:.3f}; correlation of z with depth {with_depth:.2f}")


def settings_for(*overrides: str) -> dict:
    with initialize_config_dir(CONFIGS, version_base="1.3"):
        return plain(compose("train", ["trainer.enable_progress_bar=false", *overrides]))


def peak_of_a_run(folder: Path) -> float:
    options = "model.likelihood=negative_binomial", "model.eval_samples=10", "trainer.max_epochs=2"
    train(settings_for("data=table", f"data.path={folder / 'counts.npz'}", *options), folder)
    return harness.memory_mb()


def memory(folder: Path) -> None:
    random, rows, columns = np.random.default_rng(0), 100_000, 20_000
    places = (50 * np.arange(400, dtype=np.int32) + random.integers(50, size=(rows, 400), dtype=np.int32)).ravel()
    values = random.geometric(0.5, len(places)).astype(np.float32)
    matrix = scipy.sparse.csr_array(
        (values, places, np.arange(0, len(places) + 1, 400, dtype=np.int32)), (rows, columns)
    )
    scipy.sparse.save_npz(folder / "counts.npz", matrix, compressed=False)
    del matrix, places, values
    print(f"Peak of a run on 100,000 x 20,000 at 2%: {harness.in_fresh_process(peak_of_a_run, folder):,.0f} MB")


def reuters() -> None:
    """The baseline has a mean share and a dispersion for each word, or a common one where that is better."""
    from lda.datasets import load_reuters

    test, fitted = np.split(np.random.default_rng(0).permutation(load_reuters()), [80])
    shares = (fitted.sum(0) + 0.5) / (fitted.sum(0) + 0.5).sum()

    def independent(x: np.ndarray, shape: np.ndarray | float) -> np.ndarray:
        return stats.nbinom.logpmf(x, shape, shape / (shape + x.sum(1, keepdims=True) * shares))

    common = optimize.minimize_scalar(lambda s: -independent(fitted, s).sum(), bounds=(0.01, 100)).x
    grid = common * np.exp(np.linspace(-4, 4, 33))
    by_word = np.array([independent(fitted, shape).sum(0) - 0.5 * np.log(shape / common) ** 2 for shape in grid])
    baseline = max(independent(test, shape).sum(1).mean() for shape in (common, grid[by_word.argmax(0)]))
    ours = VAE(likelihood="negative_binomial", random_state=0).fit(scipy.sparse.csr_array(fitted)).score(test)
    print(f"Reuters, held-out log-likelihood: {ours:.1f}; independent negative binomials {baseline:.1f}")


def holes(root: str, folder: Path) -> None:
    train(settings_for("experiment=fashion_holes", f"data.root={root}", "report=false"), folder)
    splits = torchvision_images(VAEModule.needs, name="fashion_mnist", root=root, val_fraction=0)
    known, test = splits.train.rows.flatten(1) / 255, splits.parts["test"].rows[:2000] / 255
    hole = torch.zeros(1, 28, 28, dtype=torch.bool)
    hole[:, 9:19, 9:19] = True
    filled, std = map(torch.tensor, load(folder / "model.ckpt").impute(test.masked_fill(hole, torch.nan), True))
    nearest = torch.cdist(test.flatten(1)[:, ~hole.flatten()], known[:, ~hole.flatten()]).topk(5, largest=False).indices
    errors, theirs = (filled - test)[:, hole], (known[nearest].mean(1) - test.flatten(1))[:, hole.flatten()]
    print(
        f"RMSE in the hole: {errors.square().mean().sqrt():.4f}; 5 nearest images {theirs.square().mean().sqrt():.4f}"
    )
    print(f"Stated standard deviation: {std[:, hole].square().mean().sqrt():.4f}")
    print(f"True pixels within 1.645 standard deviations: {(errors.abs() < 1.645 * std[:, hole]).float().mean():.3f}")


def anomalies(root: str, folder: Path) -> None:
    """Each model sees 2,000 tops. The pictures that it must rank below new tops are emptier ones, or damaged ones."""
    parts = torchvision_images(VAEModule.needs, name="fashion_mnist", root=root, val_fraction=0).parts
    kinds = ["T-shirt/top", "Pullover", "Dress", "Coat", "Shirt"]
    tops, new = (part.rows[np.isin(part.labels, kinds)] / 255 for part in parts.values())
    new, patched = new[:300], new[300:600].clone()
    patched[..., 11:17, 11:17] = (patched[..., 11:17, 11:17] < 0.5).float()
    numbers = torch.nn.functional.interpolate(torch.tensor(load_digits().images[:300, None] / 16).float(), 20)
    odd = {
        "other clothes": parts["test"].rows[~np.isin(parts["test"].labels, kinds)][:300] / 255,
        "digits": torch.nn.functional.pad(numbers, (4, 4, 4, 4)),
        "patched": patched,
    }
    for likelihood in ("auto", "gaussian", "discretized", "bernoulli"):
        model = VAE(likelihood=likelihood, max_epochs=20, eval_samples=20, random_state=0).fit(tops[:2000])
        usual, is_odd = model.score_samples(new), np.arange(600) >= 300
        areas = {name: roc_auc_score(is_odd, -np.r_[usual, model.score_samples(x)]) for name, x in odd.items()}
        print(f"{likelihood}: AUC {', '.join(f'{name} {area:.2f}' for name, area in areas.items())}", flush=True)
        picture_grid(torch.tensor(model.sample(24)), 12).save(folder / f"{likelihood}.png")


def fashion(root: str, folder: Path) -> None:
    started = time.perf_counter()
    train(settings_for("experiment=fashion_clusters", f"data.root={root}"), folder)
    minutes, model = (time.perf_counter() - started) / 60, load(folder / "model.ckpt")
    parts = torchvision_images(VAEModule.needs, name="fashion_mnist", root=root, val_fraction=0).parts
    test = parts["test"]
    kmeans = KMeans(10, n_init=3, random_state=0).fit(parts["train"].rows.flatten(1) / 255)
    found = model.predict(test.rows), kmeans.predict(test.rows.flatten(1) / 255)
    ours, theirs = (normalized_mutual_info_score(test.labels, clusters) for clusters in found)
    print(f"Test NMI {ours:.3f} with {model.n_clusters_} clusters, in {minutes:.1f} min; k-means {theirs:.3f}")


def main() -> None:
    plain_ones = {"conditions": conditions, "clusters": clusters, "counts": counts, "reuters": reuters}
    on_fashion = {"holes": holes, "anomalies": anomalies, "fashion": fashion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*plain_ones, "memory", *on_fashion])
    parser.add_argument("--fashion")
    parser.add_argument("--output", type=Path, default=Path("outputs/deep"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_machine()
    for name in arguments.names:
        if name in plain_ones:
            plain_ones[name]()
            continue
        (folder := arguments.output / name).mkdir(parents=True, exist_ok=True)
        memory(folder) if name == "memory" else on_fashion[name](arguments.fashion, folder)


if __name__ == "__main__":
    main()
