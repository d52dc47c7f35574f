"""Mixtures by variational inference, with moves that find the number of clusters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.numerics.memory import require_matrices
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.mixture.components import VARIANCE_RANGE, ComponentPrior
from lvm_lightning.mixture.diagnostics import on_discrete_columns, on_outliers
from lvm_lightning.mixture.discrete import Discrete
from lvm_lightning.mixture.factor_mixture import FactorMixture
from lvm_lightning.mixture.fitting import FIRST_COMPONENTS, FiniteAscent, StickBreakingAscent
from lvm_lightning.mixture.inference import Mixture
from lvm_lightning.mixture.posterior import MixturePosterior
from lvm_lightning.mixture.weights import Dirichlet, Sticks
from lvm_lightning.parts.standardizer import Standardizer

Covariance = Literal["auto", "full", "diagonal", "factor"]

_SAMPLE_CELLS = 2**22
_NARROW, _MOST_FACTORS = 20, 128
_MOST_COMPONENTS = 200  # where their number is not given
FEWEST_SHOWN = 3  # rows of a cluster whose profile a report shows


def _discrete_columns(schema: Schema) -> Discrete | None:
    columns = dict(enumerate(schema.columns))
    levels = {j: len(column.categories) for j, column in columns.items() if column.categories}
    means = {j: max(column.center, 1e-3) for j, column in columns.items() if column.kind == "count"}
    real = tuple(j for j in columns if j not in levels | means)
    return Discrete(real, (*levels,), (*levels.values(),), (*means,), (*means.values(),)) if levels or means else None


class MixtureModule(PassModule):
    """A Gaussian mixture by coordinate-ascent variational inference. A subclass chooses the prior on the weights pi.

    Row x of cluster k is N(mu_k, Sigma_k), with a Normal-Wishart prior on each cluster, in standardized units.

        E-step  r_k = softmax_k(E log pi_k + E log N(x; mu_k, Sigma_k)), summed into each cluster's count and moments
        M-step  q(pi) from the counts (weights.py), q(mu, Sigma) from the moments (components.py)

    Both posteriors are closed forms of those sums. So the M-step only stores the sums, and the posteriors are computed
    from them for each E-step, ELBO and prediction. Between the steps it tries to merge, split or delete clusters, and
    keeps a move that raises the ELBO (search.py).

    Parameters
    ----------
    covariance : {"auto", "full", "diagonal", "factor"}
        The form of each cluster's covariance. With "factor" each has loadings and a diagonal noise, and finds its own
        number of factors. "auto" is that for d > 20 real columns and under d^2 rows, and otherwise "full".
    max_factors : int or None
        The most factors that a cluster may have. None allows one for every two columns, and at most 128.
    categories : bool
        Whether text, numbers with at most twelve values and declared counts are modelled as such, as in latent class
        analysis. False takes every number for a real one, and text only where there is no number.
    prior_variance : float or None
        A cluster's usual variance as a share of its column's: one over the mean of a Wishart prior with d + 2 degrees
        of freedom. None maximizes the ELBO between 0.001 and 1.
    mean_precision : float or None
        How many rows the prior on a cluster's mean is worth. None maximizes the ELBO between 0.0001 and 0.1.
    memoized : bool
        Whether the clusters are updated after each batch, from the remembered sums of the others. The result then
        depends on the batches.
    max_iter : int
        The largest number of passes over the rows, those of rejected moves included.
    tol : float
        The fit has converged when a pass gains less than this, in nats per row, and no move helps.
    """

    report_sections = ("mixture",)
    _objective_name = "elbo"
    scored_training_rows = 200_000
    _refits = True
    _weights_title: ClassVar[str] = "Weights"

    count: Tensor
    moments: Tensor
    tallies: Tensor  # only with discrete columns, as is the next
    cluster_of: Tensor

    def _configure(self, weights: Sticks | Dirichlet) -> None:
        self.needs = Needs(categories=self.hparams["categories"], ordinal=True, classes=True, logarithms=True)
        given = {"variance": self.hparams["prior_variance"], "kappa": self.hparams["mean_precision"]}
        self._learned = tuple(name for name, value in given.items() if value is None)
        prior = ComponentPrior(given["variance"] or 0.15, given["kappa"] or 0.05)
        self._at_start = Mixture(prior, weights, self.hparams["covariance"] == "diagonal")

    def _build(self) -> None:
        self.standardizer = Standardizer(self.schema)
        discrete = _discrete_columns(self.schema)
        self._reals = self.schema.width if discrete is None else len(discrete.real)
        self._has_reals, self._at_start = bool(self._reals), replace(self._at_start, discrete=discrete)
        self._take(self.hparams["covariance"])
        for name in ("count", "moments", "tallies")[: 2 + (discrete is not None)]:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        if discrete is not None:
            self.register_buffer("cluster_of", torch.zeros(0, dtype=torch.int64))

    def _take(self, covariance: str) -> None:
        """Make the model of that form of the covariances. Until the rows are known, "auto" is "full"."""
        self.covariance = "diagonal" if not self._has_reals else "full" if covariance == "auto" else covariance
        parts = (
            self._at_start.prior,
            self._at_start.weight_prior,
            self.covariance == "diagonal",
            self._at_start.discrete,
        )
        most = min(self._reals, self.hparams["max_factors"] or min(_MOST_FACTORS, max(1, self._reals // 2)))
        self._at_start = FactorMixture(*parts, most) if self.covariance == "factor" else Mixture(*parts)

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        super()._restore(stored, weights)
        if weights["moments"].ndim == 3:
            self._take("factor")

    @property
    def _most(self) -> int:
        return self.hparams["n_components"] or _MOST_COMPONENTS

    def _initialize(self, rows: Tensor) -> None:
        size = max(len(rows), self._fitted_with.get("rows", 0))
        is_wide = self._reals > _NARROW and size < self._reals**2 and not self.hparams["memoized"]
        if self.hparams["covariance"] == "auto" and (is_wide or self.hparams["max_factors"]):
            self._take("factor")
        if self.covariance == "full":
            count, width = min(self.hparams["n_components"] or FIRST_COMPONENTS, len(rows)), self.schema.width
            what = f"Full covariances of {width:,} columns"
            require_matrices(12 * count, width, self.trainer.strategy.root_device, what, "use covariance=factor")
        self.standardizer.measure(rows)

    def _sample_size(self, width: int) -> int:
        """Splits are proposed from the sample, which takes many rows for each entry of a full covariance."""
        wanted = (
            0 if self.hparams["covariance"] in ("diagonal", "factor") else min(40 * width**2, _SAMPLE_CELLS // width)
        )
        return max(super()._sample_size(width), wanted)

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return max(256, 2**20 // width)

    def _finish(self) -> None:
        self.fit_statistics |= {"n_clusters": self.n_clusters, "alpha": self.mixture.weights(self.count).alpha}
        if (
            isinstance(model := self.mixture, FactorMixture)
            and model.most_factors in self.ranks
            and model.most_factors < self._reals // 2
        ):
            self.notes.append(f"A cluster uses all {model.most_factors} factors, and may have more; raise max_factors.")
        if "variance" in self._learned and self.mixture.prior.variance <= VARIANCE_RANGE[0]:
            self.notes.append(
                "Some clusters are flat or all but points, as repeated values or dependent columns make them, so "
                "prior_variance is at its floor and the likelihood depends on it."
            )

    def _idle_options(self) -> dict[str, str]:
        idle = (
            {"memoized": "to full and diagonal covariances"}
            if self.covariance == "factor"
            else {"max_factors": "to covariance=factor"}
        )
        return idle | dict.fromkeys(() if self._has_reals else ("prior_variance", "mean_precision"), "to real columns")

    def _choices(self) -> list[str]:
        if self.covariance != "factor" or self.hparams["covariance"] != "auto" or self.hparams["max_factors"]:
            return []
        return ["the rows are too few for full covariances, so each cluster has factors (covariance=factor)"]

    def _chosen_options(self) -> dict[str, str]:
        return {"covariance": self.covariance}

    @property
    def log_likelihood_kind(self) -> str:  # type: ignore[override]
        return "lower bound" if self.covariance == "factor" else "exact"

    def _held_data(self) -> str | None:
        is_tiny = (self.count >= 0.5) & (self.count < FEWEST_SHOWN - 0.5)
        return "the sums of clusters of one or two rows, which give those rows away" if is_tiny.any() else None

    def _review(self, train: Part) -> None:
        if self.n_clusters > 1:
            self.notes += on_outliers(self.posterior, train)
            self.notes += [] if self.schema.is_image else on_discrete_columns(self.posterior, thin(train.rows, 2000))

    # Its answers

    @property
    def mixture(self) -> Mixture:
        if not self.fit_statistics:
            return self._at_start
        prior = ComponentPrior(self.fit_statistics["prior_variance"], self.fit_statistics["mean_precision"])
        return replace(self._at_start, prior=prior)

    @property
    def posterior(self) -> MixturePosterior:
        of_discrete = (getattr(self, name, self.count[:0]) for name in ("tallies", "cluster_of"))
        return MixturePosterior(self.mixture, self.standardizer, self.count, self.moments, *of_discrete)

    @property
    def n_clusters(self) -> int:
        return self.posterior.n_clusters

    @property
    def sizes(self) -> Tensor:
        """The expected number of rows in each cluster."""
        return self.posterior.sizes

    @property
    def ranks(self) -> list[int]:
        """The number of factors of each cluster."""
        return self.posterior.shapes().weight.any(1).sum(1).tolist()

    def clusters(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the expected weights, and the real columns' means and covariances. Diagonal ones are (clusters, d)."""
        return self.posterior.clusters()

    def log_likelihood(self, x: Tensor) -> Tensor:
        """Return the log posterior predictive density of each row's observed cells, a mixture of Student-t's."""
        return self.posterior.log_likelihood(x)

    def cluster_probabilities(self, x: Tensor) -> Tensor:
        """Return each row's probability of each cluster: (n, d) -> (n, n_clusters)."""
        return self.posterior.cluster_probabilities(x)

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each cell's standard deviation or probability."""
        return self.posterior.impute(x)

    def sample(self, n: int) -> Tensor:
        return self.posterior.sample(n)

    def _draw_gaps(self, x: Tensor) -> Tensor:
        return self.posterior.draw_gaps(x)


class DPMixtureModule(MixtureModule):
    """A Dirichlet-process mixture of Gaussians, which finds its number of clusters, by variational inference.

    The weights come from stick-breaking: pi_k = V_k prod_{j<k} (1 - V_j), with V_k ~ Beta(1, alpha). Given the
    clusters' expected sizes N_k, the sticks' update is q(V_k) = Beta(1 + N_k, alpha + sum_{j>k} N_j).

    Parameters
    ----------
    n_components : int or None
        The truncation: the most components that may hold rows. None starts from 30, and splits them up to 200.
    alpha : float or None
        The concentration. Higher values favour more clusters. None learns it.
    alpha_shape : float
        The shape of the Gamma prior on a learned `alpha`.
    alpha_rate : float
        The rate of that prior.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = DPMixtureModule()
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> weights, means, covariances = module.clusters()

    """

    name = "dp_mixture"
    title = "Dirichlet-process mixture"
    _weights_title = "Stick weights"

    @checked
    def __init__(
        self,
        *,
        n_components: PositiveInt | None = None,
        covariance: Covariance = "auto",
        max_factors: PositiveInt | None = None,
        categories: bool = True,
        alpha: PositiveFloat | None = None,
        alpha_shape: PositiveFloat = 1.0,
        alpha_rate: PositiveFloat = 1.0,
        prior_variance: PositiveFloat | None = None,
        mean_precision: PositiveFloat | None = None,
        memoized: bool = False,
        max_iter: PositiveInt = 5000,
        tol: NonNegativeFloat = 1e-7,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._configure(Sticks(alpha, alpha_shape, alpha_rate))

    def _new_inference(self) -> Inference:
        return StickBreakingAscent(self)

    def _idle_options(self) -> dict[str, str]:
        idle = ("alpha_shape", "alpha_rate") if self.hparams["alpha"] else ()
        return super()._idle_options() | dict.fromkeys(idle, "where alpha is learned")

    def _finish(self) -> None:
        super()._finish()
        if self.posterior.components_in_use == self._most:
            self.notes.append(f"The truncation is reached: all {self._most} clusters are in use; raise n_components.")

    def _choices(self) -> list[str]:
        if (count := self.posterior.components_in_use) == self.n_clusters:
            return super()._choices()
        return [f"components that only a category parts are joined, so {count} of them form {self.n_clusters} clusters"]


class FiniteMixtureModule(MixtureModule):
    """A mixture of a given number of Gaussians, with pi ~ Dirichlet(alpha, ..., alpha), by variational inference.

    Parameters
    ----------
    n_components : int
        The number of components. The fit warns when some stay empty.
    alpha : float
        The concentration of the Dirichlet prior, for each weight.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = FiniteMixtureModule(n_components=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> weights, means, covariances = module.clusters()

    """

    name = "finite_mixture"
    title = "Finite mixture"

    @checked
    def __init__(
        self,
        *,
        n_components: PositiveInt = 3,
        covariance: Covariance = "auto",
        max_factors: PositiveInt | None = None,
        categories: bool = True,
        alpha: PositiveFloat = 1.0,
        prior_variance: PositiveFloat | None = None,
        mean_precision: PositiveFloat | None = None,
        memoized: bool = False,
        max_iter: PositiveInt = 5000,
        tol: NonNegativeFloat = 1e-7,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._configure(Dirichlet(alpha, n_components))

    def _new_inference(self) -> Inference:
        return FiniteAscent(self)

    def _finish(self) -> None:
        super()._finish()
        if self.n_clusters < (most := self.hparams["n_components"]):
            self.notes.append(f"The rows support {self.n_clusters} of the {most} components; the others stay empty.")
