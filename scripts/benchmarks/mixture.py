"""The Dirichlet-process mixture beside scikit-learn's: python scripts/benchmarks/mixture.py"""

import warnings
from functools import partial

import harness
import numpy as np
import torch
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture

from lvm_lightning import DPMixture
from lvm_lightning.core.numerics import threads
from lvm_lightning.mixture import moves

CLUSTERS, COLUMNS, TRUNCATION = 12, 16, 30


def points(rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, their true clusters, and the clusters that the true parameters give them."""
    generator = np.random.default_rng(0)
    weights = 0.75 ** np.arange(CLUSTERS) / (0.75 ** np.arange(CLUSTERS)).sum()
    means = generator.normal(0, 1.5, (CLUSTERS, COLUMNS))
    roots = generator.normal(size=(CLUSTERS, COLUMNS, 2 * COLUMNS)) / np.sqrt(2 * COLUMNS)
    gaussians = [multivariate_normal(mean, root @ root.T) for mean, root in zip(means, roots, strict=True)]
    labels, x = generator.choice(CLUSTERS, rows, p=weights), np.empty((rows, COLUMNS))
    for k, gaussian in enumerate(gaussians):
        x[labels == k] = gaussian.rvs(np.sum(labels == k), generator)
    return x, labels, (np.column_stack([g.logpdf(x) for g in gaussians]) + np.log(weights)).argmax(1)


def one_pass(x: np.ndarray) -> None:
    """An E-step, an M-step and the bound, with all 30 components in use on both sides."""
    module, rows = DPMixture().fit(x[:1000]).module_, torch.tensor(x)
    start = moves.start(module.mixture, module.standardizer(rows[:10_000]), TRUNCATION, 0)
    theirs = BayesianGaussianMixture(n_components=TRUNCATION, max_iter=1, random_state=0).fit(x)

    def our_pass() -> int:
        with threads.only("scipy"):
            sums = module.mixture.e_step(module.standardizer(rows), start)
        module.mixture.elbo(sums)
        return len(sums.count)

    def their_pass() -> int:
        log_norm, log_shares = theirs._e_step(x)
        theirs._m_step(x, log_shares)
        theirs._compute_lower_bound(log_shares, log_norm)
        return log_shares.shape[1]

    # A row's log densities are linear in its distinct products x_i x_j, and so are the clusters' moments.
    products = np.ones(((COLUMNS + 1) * (COLUMNS + 2) // 2, 2000))
    coefficients = np.ones((TRUNCATION, len(products)))

    def floor() -> None:
        for _ in range(len(x) // products.shape[1]):
            (coefficients @ products) @ products.T

    passes = {"lvm_lightning": our_pass, "floor": floor, "scikit-learn": their_pass}
    harness.print_table("One pass", harness.in_turns(passes, 7), "components")


def added_memory(rows: int) -> float:
    x = points(rows)[0]
    DPMixture().fit(x[:1000])
    harness.reset_peak_memory()
    before = harness.memory_mb("VmRSS")
    DPMixture(random_state=0).fit(x)
    return harness.memory_mb() - before


def main() -> None:
    warnings.simplefilter("ignore")
    harness.print_machine()
    x, labels, best_possible = points(100_000)
    one_pass(x)
    models = {
        "lvm_lightning": DPMixture(TRUNCATION, random_state=0),
        "scikit-learn": BayesianGaussianMixture(n_components=TRUNCATION, random_state=0),
    }
    results = harness.in_turns({name: partial(model.fit, x) for name, model in models.items()}, 1)
    found = {name: model.predict(x) for name, model in models.items()}
    scores = {name: (seconds, adjusted_rand_score(labels, found[name])) for name, (seconds, _) in results.items()}
    harness.print_table("A whole fit, 100,000 x 16", scores, "adjusted Rand index")
    for name, model in models.items():
        print(f"  {name}: {len(set(found[name]))} clusters, converged: {model.converged_}")
    print(f"  the true parameters' own index: {adjusted_rand_score(labels, best_possible):.6f}")
    print(f"Peak memory beyond 1,000,000 rows: {harness.in_fresh_process(added_memory, 1_000_000):.0f} MB")


if __name__ == "__main__":
    main()
