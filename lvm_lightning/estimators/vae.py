"""The variational autoencoder as an estimator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY

from torch import nn

from lvm_lightning.estimators.base import estimator
from lvm_lightning.estimators.verbs import Embeds, Generates
from lvm_lightning.models import VAEModule


@estimator
class VAE(Embeds, Generates):
    """A variational autoencoder for tables with gaps and categories, and for images (n, channels, height, width).

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> x = load_iris().data
    >>> VAE(2, random_state=0).fit(x).transform(x).shape
    (150, 2)
    """

    _modules = (VAEModule,)

    n_components: int | None = None
    _: KW_ONLY
    likelihood: str | nn.Module = "auto"
    variance: str = "shared"
    network: str = "auto"
    hidden: Sequence[int] | None = None
    activation: str = "silu"
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    prior: str | nn.Module = "standard"
    prior_components: int = 50
    beta: float = 1.0
    warmup_epochs: int = 0
    free_bits: float = 0.0
    importance_samples: int = 1
    eval_samples: int = 200
    lr: float = 3e-3
    patience: int | str | None = "auto"
    cuda_graph: bool = True
    optimizer: Callable | None = None
    scheduler: Callable | None = None
    batch_size: int | None = None
    max_epochs: int | None = None
    val_fraction: float | None = None
    column_types: Mapping[str, str] | None = None
