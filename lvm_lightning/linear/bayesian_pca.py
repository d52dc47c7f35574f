"""Bayesian PCA with automatic relevance determination."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.errors import InputError
from lvm_lightning.linear import em_steps, variational_pca
from lvm_lightning.linear.base import LinearModule, scales_by_column
from lvm_lightning.linear.item_factors import ItemFactors, factors_for
from lvm_lightning.linear.parameter_posterior import ParameterPosterior
from lvm_lightning.linear.variational_em import SiteEM, VariationalEM
from lvm_lightning.linear.views import members_of, with_likelihoods
from lvm_lightning.parts import standardizing

_KINDS = {"count": "counts, which are negative binomial", "binary": "0/1 answers, which are Bernoulli"}

Views = Annotated[dict[str, str | Annotated[list[str], Field(min_length=1)]], Field(min_length=1)]


class BayesianPCAModule(LinearModule):
    """Bayesian PCA: PPCA with a prior w_i ~ N(0, I / alpha_i) on each column of W, by variational inference.

    Each alpha_i is learned, which is automatic relevance determination: a needless component's alpha_i grows without
    bound, and the component is dropped. The priors apply to centred data in units of its own standard deviation.

    Parameters
    ----------
    latent_dim : int or None
        The number of components to start from. None takes 64, and without views up to 256 of a table that plainly
        has more.
    views : dict of str to str or list of str, or None
        Each view's name with its columns, or with patterns such as "gene_*". Each has its own alpha_i, so that a
        component may be shared by views or private to one. Other columns are left out. None makes a view of each file,
        where the data are several.
    noise : {"auto", "shared", "column"}
        Whether the columns share one noise precision. One for each column is Bayesian factor analysis. "auto" is that
        with views, and otherwise "shared".
    prior_shape : float
        The shape of the Gamma priors on each alpha_i and on the noise precision.
    prior_rate : float
        The rate of those priors.
    mean_precision : float
        The precision of the Gaussian prior on mu.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = BayesianPCAModule()
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.impute(rows)[0].shape
    torch.Size([100, 6])
    """

    name = "bayesian_pca"
    title = "Bayesian PCA"
    report_sections = ("views", "weights", "relevance")
    _objective_name = "elbo"
    inference: VariationalEM
    view_members: Tensor | None = None  # (views, columns), with 1 where a column is in a view

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        views: Views | None = None,
        noise: Literal["auto", "shared", "column"] = "auto",
        standardize: standardizing.Standardize = "auto",
        prior_shape: PositiveFloat = 1e-3,
        prior_rate: PositiveFloat = 1e-6,
        mean_precision: PositiveFloat = 1e-3,
        max_iter: PositiveInt = 2000,
        tol: NonNegativeFloat = 1e-6,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._priors = variational_pca.Priors(prior_shape, prior_rate, mean_precision)
        self._isotropic = noise != "column" and views is None
        self.needs = standardizing.needs_of(standardize if self._isotropic else True)
        self._views = {view: [own] if isinstance(own, str) else own for view, own in (views or {}).items()}
        if self._views:
            named = tuple(name for own in self._views.values() for name in own)
            self.needs = replace(self.needs, columns=named, declared=True)

    def _views_in(self, schema: Schema) -> dict[str, list[str]]:
        return self._views or schema.reading.get("views", {})

    @property
    def view_names(self) -> list[str]:
        return list(self._views_in(self.schema))

    def _choose(self, splits: Splits) -> Splits:
        if not (views := self._views_in(splits.schema)):
            return splits
        rows = torch.cat([part.rows for part in splits.parts.values()])
        return replace(splits, schema=with_likelihoods(splits.schema, members_of(views, splits.schema), rows))

    def _build(self) -> None:
        views = self._views_in(self.schema)
        if views and self.hparams["noise"] == "shared":
            raise InputError("With views each column has its own noise; leave noise=shared out.")
        if many := [j for j, column in enumerate(self.schema.columns) if len(column.categories) > 2]:
            raise InputError(
                f"A view takes no category of over two levels, such as {self.schema.quoted(many)}; leave it out."
            )
        self._isotropic = self.hparams["noise"] != "column" and not views
        self.view_members = members_of(views, self.schema) if views else None
        self.gaussian, self.uncertainty = factors_for(self.schema), ParameterPosterior(self._isotropic)

    @property
    def view_variance_ratio(self) -> Tensor:
        """The share of each view's variance that each component explains: (views, components)."""
        assert self.view_members is not None
        members, squares = self.view_members.to(self.gaussian.weight), self.gaussian.weight.square()
        return (members / members.sum(1, keepdim=True)) @ (squares / (squares.sum(1) + self.gaussian.noise)[:, None])

    def _choices(self) -> list[str]:
        lines = super()._choices()
        for view, line in zip(self.view_names, () if self.view_members is None else self.view_members, strict=True):
            kinds = {self.schema.columns[j].kind for j in line.nonzero()[:, 0].tolist()}
            lines += [f"the view {view!r} holds {_KINDS[kind]}" for kind in kinds & _KINDS.keys() if len(kinds) == 1]
        return lines

    def _chosen_options(self) -> dict[str, Any]:
        """Its number of components is inferred, and so is uncertain too."""
        return {"standardize": scales_by_column(self)} if self._isotropic else {}

    def _idle_options(self) -> dict[str, str]:
        return (
            {"standardize": "to noise=shared, and without views"}
            if self.hparams["standardize"] is False and not self._isotropic
            else {}
        )

    def _new_inference(self) -> Inference:
        return SiteEM(self) if isinstance(self.gaussian, ItemFactors) else VariationalEM(self)

    def _finish(self) -> None:
        if self.view_members is not None:
            order = (self.view_members.sum(1).to(self.gaussian.weight) @ self.view_variance_ratio).argsort(
                descending=True, stable=True
            )
            self.gaussian.rotate(torch.eye(len(order)).to(self.gaussian.weight)[:, order])
            if self.inference.state.relevance.numel():
                self.inference.state.relevance = self.inference.state.relevance[:, order]
        self.gaussian.rotate(em_steps.signs_of_largest(self.gaussian.weight).diag())
        if not self.latent_dim:
            self.notes.append("No component stands out from the noise: the columns look independent.")
        elif self.latent_dim == self.inference.state.capped:
            self.notes.append(f"All {self.latent_dim} components are in use, and there may be more; raise latent_dim.")
