"""The Bayesian GP-LVM as an estimator."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

from lvm_lightning.core.estimators.base import estimator
from lvm_lightning.core.estimators.verbs import EmbeddingMethods, GenerativeMethods
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.gp.lvm import GPLVMModule


@estimator
class GPLVM(EmbeddingMethods, GenerativeMethods):
    """The Bayesian GP-LVM: probabilistic PCA with a kernel, which switches off the latent dimensions it does not need.

    Attributes
    ----------
    relevance_ : array (components,)
        Each latent dimension's inverse squared lengthscale, as a share of the largest.
    n_active_ : int
        The number of latent dimensions in use, whose posterior means have a variance above 0.05.
    kernel_ : str
        The kernel expression with its fitted values, for standardized rows.
    noise_variance_ : float or array (columns,)
        The noise variance in the data's units. It is an array where each column has its own scale.
    elbo_ : float
        The evidence lower bound, in nats per row and with all its constants.
    n_iter_ : int
        The number of iterations.

    Examples
    --------
    >>> import numpy as np
    >>> random = np.random.default_rng(0)
    >>> t = random.uniform(-2, 2, 60)
    >>> x = np.column_stack([t, np.sin(t), np.cos(t)]) + 0.03 * random.normal(size=(60, 3))
    >>> GPLVM(2, inducing=12).fit(x).n_active_
    1
    """

    _modules = (GPLVMModule,)

    n_components: int | None = None
    _: KW_ONLY
    kernel: str = "rbf"
    inducing: int = 50
    standardize: bool | str = "auto"
    column_types: Mapping[str, Any] | str | None = None
    max_iter: int = 5000
    tol: float = 1e-4

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        process, statistics = self.module_.process, module.fit_statistics
        self.relevance_, self.n_active_ = self.module_.relevance.cpu().numpy(), int(statistics["active_units"])
        self.kernel_: str = process.covariance.written(process.hyperparameters())
        noise = (process.noise_variance() * self.module_.standardizer.unit.square()).cpu().numpy()
        self.noise_variance_ = noise if self.standardize else float(noise[0])
        self.elbo_, self.n_iter_ = statistics["elbo"], len(self.module_._curve())
