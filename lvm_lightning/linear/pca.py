"""Principal components, plain and probabilistic."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.passes import Iteration, PassModule
from lvm_lightning.data.schema import Needs
from lvm_lightning.errors import InputError
from lvm_lightning.linear import em_steps
from lvm_lightning.linear.base import LinearModule, sample_size_for, scales_by_column, with_known_parameters
from lvm_lightning.linear.gaussian import LinearGaussian
from lvm_lightning.linear.gaussian_em import GaussianEM
from lvm_lightning.linear.moments import LARGEST_SIDE, SampleCovariance
from lvm_lightning.linear.parameter_posterior import ParameterPosterior
from lvm_lightning.parts import standardizing


class PPCAModule(LinearModule):
    """Probabilistic PCA: z ~ N(0, I) and x | z ~ N(W z + mu, sigma^2 I), by maximum likelihood.

    For complete data W = U (Lambda - sigma^2 I)^(1/2), from the covariance's leading eigenpairs, and sigma^2 is the
    mean of its other eigenvalues. With gaps it is fitted by the EM of factor analysis, with one pooled noise variance.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = PPCAModule(latent_dim=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.embed(rows)[0].shape
    torch.Size([100, 2])
    """

    name = "ppca"
    title = "Probabilistic PCA"

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        standardize: standardizing.Standardize = "auto",
        parameter_uncertainty: bool = True,
        max_iter: PositiveInt = 1000,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self.needs = standardizing.needs_of(standardize)

    def _new_inference(self) -> Inference:
        return GaussianEM(self)


class _PrincipalEM(GaussianEM):
    """It also keeps the directions and their variances."""

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        if self.model.hparams["latent_dim"] is not None or self.state.has_gaps:
            return super()._choose_size(sample, n_rows)
        if (size := min(n_rows, self.model.schema.width)) > LARGEST_SIDE:
            raise InputError(f"This table has {size:,} components, too many to compute them all; set latent_dim.")
        return size

    def _start(self, data: SampleCovariance, size: int) -> None:
        values, vectors = data.principal(size)
        self.gaussian.set(em_steps.ppca(data, values, vectors, self.model._noise_floor)[0])
        self.model.fit_statistics, self.model.converged = {"rows": data.rows}, not self.state.has_gaps
        self._set_components(values, vectors, data.variance.sum())

    def m_step(self, statistics: em_steps.Expected) -> float | Iteration:
        bound = super().m_step(statistics)
        (vectors, lengths, _), noise = torch.linalg.svd(self.gaussian.weight, full_matrices=False), self.gaussian.noise
        self._set_components(lengths.square() + noise[0], vectors, lengths.square().sum() + noise.sum())
        return bound

    def _set_components(self, values: Tensor, vectors: Tensor, total: Tensor) -> None:
        factor = self.model._score_unit().square() / (1 - 1 / self.model.fit_statistics["rows"])
        self.model.directions = vectors * em_steps.signs_of_largest(vectors)
        self.model.variances, self.model.total_variance = factor * values, factor * total


class PCAModule(PassModule, described_by=(LinearModule,)):
    """Principal component analysis: the covariance's leading eigenvectors.

    It is PPCA's limit as sigma -> 0, so it has no likelihood. Where cells are missing, PPCA supplies the covariance and
    their expected values.

    Parameters
    ----------
    latent_dim : int or None
        The number of components. None takes all; with gaps, as many as parallel analysis finds.
    standardize : bool
        Whether each column is measured by its own standard deviation, which gives the correlations' components.

    Attributes
    ----------
    latent_dim : int
        The number of components in the fitted model.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = PCAModule(latent_dim=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.embed(rows)[0].shape
    torch.Size([100, 2])
    """

    name = "pca"
    title = "Principal component analysis"
    report_sections = ("principal_components",)
    latent_title = "components"
    _isotropic, _noise_floor = True, LinearModule._noise_floor

    inference: Any
    directions: Tensor  # (d, k), orthonormal
    variances: Tensor  # along them, with n - 1 as the divisor
    total_variance: Tensor

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        standardize: bool = False,
        parameter_uncertainty: bool = True,
        max_iter: PositiveInt = 1000,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self.needs = Needs(keeps_constant_columns=not standardize)

    def _build(self) -> None:
        self.gaussian, self.uncertainty = LinearGaussian(self.schema), ParameterPosterior(isotropic=True)
        for name in ("directions", "variances", "total_variance"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def _new_inference(self) -> Inference:
        return _PrincipalEM(self)

    def _sample_size(self, width: int) -> int:
        return sample_size_for(self.hparams["latent_dim"], width, super()._sample_size(width))

    @property
    def latent_dim(self) -> int:
        return self.gaussian.weight.shape[1]

    def _score_unit(self) -> Tensor:
        """Standardized scores are in sample standard deviations, so that each column's variance counts as 1."""
        if scales_by_column(self):
            return self.gaussian.unit.new_tensor(1 - 1 / self.fit_statistics["rows"]).sqrt()
        return self.gaussian.unit[0]

    def _finish(self) -> None:
        if self.inference.state.has_gaps:
            self.notes.append("Cells are missing, so the components and their variances are those of PPCA.")

    def _completed(self, rows: Tensor, has_gaps: bool) -> Tensor:
        filled = self.gaussian.predict_gaps(rows)[0].where(rows.isnan(), rows) if has_gaps else rows
        return filled - self.gaussian.mean

    def embed(self, x: Tensor) -> tuple[Tensor, None]:
        """Return the scores (n, latent). There is no posterior, so there is no standard deviation."""
        to_scores = self.directions * self._score_unit()
        return self.gaussian.by_rows(x, lambda rows, gaps: (self._completed(rows, gaps) @ to_scores,))[0], None

    def decode(self, z: Tensor) -> Tensor:
        mean = self.gaussian.mean
        return self.gaussian.standardizer.undo(mean + z.to(mean) @ (self.directions.T / self._score_unit()))

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.embed(x)[0])

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled by PPCA, and each cell's standard deviation."""
        return self.uncertainty.impute(self.gaussian, x)

    _with_known_parameters = with_known_parameters

    @property
    def _draws_its_parameters(self) -> bool:
        return not self.uncertainty.is_known

    def _draw_gaps(self, x: Tensor) -> Tensor:
        return self.uncertainty.drawn(self.gaussian).draw_gaps(x)

    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        def sums(rows: Tensor, has_gaps: bool) -> tuple[Tensor]:
            centred = self._completed(rows, has_gaps)
            left = (centred - centred @ self.directions @ self.directions.T).masked_fill(rows.isnan(), 0)
            return (torch.stack([left, centred.masked_fill(rows.isnan(), 0)], 1).square().sum(2),)

        return dict(zip(("left", "total"), self.gaussian.by_rows(x, sums)[0].T, strict=True))

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        return {"explained_variance": 1 - means["left"] / means["total"] if means["total"] else 1.0}
