"""The base of the estimators takes data, fits a module, and saves it."""

import copy
import inspect
import logging
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from lvm_lightning._docstrings import complete_docstring
from lvm_lightning._options import Fraction, OptionError, checked
from lvm_lightning.core.abilities import choices_of
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.progress import Progress
from lvm_lightning.data.columns.decisions import decisions
from lvm_lightning.data.columns.encoding import encode, matched
from lvm_lightning.data.columns.exact import LARGEST_WHOLE
from lvm_lightning.data.columns.targets import noise_column
from lvm_lightning.data.files.header import column_names
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.images import split_images, split_with_targets
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.splits.prepare import SetAside, WildCells, with_wild_cells
from lvm_lightning.data.tables import table_in_memory
from lvm_lightning.errors import InputError

# scikit-learn's name for a parameter, where the modules have another.
_MODULE_NAMES = {"n_components": "latent_dim", "random_state": "seed"}
ESTIMATORS: dict[type[LatentModule], type["Estimator"]] = {}

T = TypeVar("T", bound="Estimator")


@dataclass_transform(eq_default=False)
def estimator(cls: type[T]) -> type[T]:
    """Make a class's fields its parameters, which `__init__` stores untouched, as scikit-learn asks."""
    dataclass(cls, repr=False, eq=False)  # type: ignore[call-overload]
    if "_modules" in vars(cls):
        ESTIMATORS.update(dict.fromkeys(cls._modules, cls))
        complete_docstring(cls, cls._modules, _MODULE_NAMES)
    return cls


@dataclass(repr=False, eq=False, kw_only=True)
class Estimator(BaseEstimator):
    """A subclass names its modules and lists its parameters; those that a module takes are passed on to it.

    Parameters
    ----------
    val_fraction : float or None
        The share of the rows that is held out to decide when to stop. None holds out a tenth, at most 5,000 rows.
    column_types : dict, str or None
        A column's name with "real", "categorical", "ordinal", "count", "positive" or "date", where its values would
        suggest another. A list of levels in their order makes it ordinal. One type alone is for all columns.
    wild_cells : {"missing", "keep"} or None
        What becomes of a cell far beyond all others in its column, as 999 typed for 3.6 is. None takes it for missing.
    batch_size : int or None
        The number of rows in a batch. None chooses it from the size of the data.
    max_epochs : int or None
        The largest number of passes over the rows. None takes the model's own limit.
    accelerator : str
        Where the fit runs: "cpu", "cuda" or "auto".
    random_state : int, numpy generator or None
        The seed of the fit and of `sample`. None gives other results each time.
    verbose : bool
        Whether the fit, and a long estimate of scores, show their progress.

    Attributes
    ----------
    converged_ : bool
        Whether the fit ended by converging, and not at a limit.
    choices_ : list of str
        What the fit decided for itself: the columns that it left out, their scales and the values that they can hold.
    module_ : LightningModule
        The fitted module.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : array of str
        The names of those columns, if X had names.
    """

    _modules: ClassVar[tuple[type[LatentModule], ...]]
    _data_options: ClassVar[tuple[str, ...]] = ("val_fraction", "column_types")

    wild_cells: WildCells | None = None
    accelerator: str = "cpu"
    random_state: Any = None
    verbose: bool = False
    module_: Any = field(init=False)

    def _module_class(self) -> type[LatentModule]:
        return self._modules[0]

    def _module_options(self) -> Iterable[str]:
        return inspect.signature(self._module_class()).parameters

    def _parameters_for(self, module: LatentModule) -> dict[str, Any]:
        """Return the parameters that make `_module_class` choose this module's class."""
        return {}

    def _refuse_idle_parameters(self) -> None:
        """Refuse parameters that were set, and that only another of its modules takes."""

    def _fit_settings(self) -> dict[str, Any]:
        settings = _present(self.get_params(deep=False), "accelerator", "batch_size", "max_epochs")
        return settings | {"callbacks": [Progress()] if self.verbose else [], "enable_progress_bar": bool(self.verbose)}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to an array, DataFrame or tensor, with NaN for missing. `y` is ignored."""
        return self._fit(X)

    def _fit(self, X: Any, **more_data: Any) -> Self:
        given = self.get_params(deep=False)
        given |= {theirs: given[ours] for ours, theirs in _MODULE_NAMES.items() if ours in given}
        module_class = self._module_class()
        self._refuse_idle_parameters()
        options = {name: given[name] for name in self._module_options() if name in given}
        try:
            module = module_class(**copy.deepcopy(options))  # a user's own networks are parameters, and stay untrained
            needs = with_wild_cells(module.needs, wild_cells=self.wild_cells)
            splits, choices = self._splits(X, needs, **_present(given, *self._data_options), **more_data)
            fit(module, splits, seed=seed_of(self.random_state), **self._fit_settings())
        except OptionError as error:
            ours = {theirs: ours for ours, theirs in _MODULE_NAMES.items()}.get(error.option, error.option)
            raise InputError(f"{ours} {error.problem}") from None
        except InputError as error:
            raise InputError(_in_our_words(str(error))) from None
        except SystemExit as error:  # Lightning turns Ctrl-C into an exit, which would end a notebook's kernel
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise
        module._fitted_with |= choices | {"wild_cells": self.wild_cells}
        self._adopt(module)
        for name, reason in module.schema.skipped.items():
            warnings.warn(f"The column {name!r} is not modelled: it is {reason}.", stacklevel=3)
        for choice in self.choices_:
            logging.getLogger("lvm_lightning").info(choice)
            if "logarithm" in choice.partition(":")[0]:  # it changes what the fitted attributes mean
                warnings.warn(f"{type(self).__name__} chose: {choice}. The type 'real' overrules that.", stacklevel=3)
        set_aside = [note for note in splits.notes if isinstance(note, SetAside) and module.needs.target]
        for note in [*set_aside, *module.notes]:
            warnings.warn(_in_our_words(note), stacklevel=3)
        if not module.converged:
            limit = "max_iter" if "max_iter" in options else "max_epochs"
            warnings.warn(f"{type(self).__name__} did not converge; raise {limit}.", ConvergenceWarning, stacklevel=3)
        return self

    @checked
    def _splits(
        self,
        X: Any,
        needs: Needs,
        *,
        val_fraction: Fraction | None = None,
        column_types: dict[str, ColumnType | list[Any]] | ColumnType | None = None,
        targets: pd.DataFrame | None = None,
        conditions: Tensor | None = None,
    ) -> tuple[Splits, dict[str, Any]]:
        data = as_data(X)
        if isinstance(data, Table):
            splits = table_in_memory(
                data, needs, column_types or {}, Holdout(val_fraction), targets, conditions=conditions
            )
        elif targets is not None:
            whole, holdout = Part(data, keys=pd.DataFrame(index=targets.index)), Holdout(val_fraction)
            splits = split_with_targets("X", whole, Table(targets, "y"), needs, holdout, noise_column(targets))
        else:
            splits = split_images("X", Part(data, conditions=conditions), needs, Holdout(val_fraction))
            if X.ndim == 3 and data.dtype != torch.uint8 and (data.shape[2] != data.shape[3] or data.min() < 0):
                splits.warnings.append(
                    f"X has shape {tuple(X.shape)}, and is taken for {len(X):,} grey pictures. If they are, give "
                    "X[:, None] to say so. If they are sequences, give them to SequenceVAE."
                )
        if column_types and not isinstance(data, Table):
            raise InputError("column_types applies only to a table, and X holds images; leave it out.")
        return splits, {"val_fraction": val_fraction, "column_types": column_types}

    @classmethod
    def _around(cls, module: LatentModule, options: dict[str, Any]) -> Self:
        """Return the estimator whose fit would have given this module."""
        estimator = cls()
        stored = {**module.hparams, **module._fitted_with, **estimator._parameters_for(module), **options}
        stored |= {ours: stored[theirs] for ours, theirs in _MODULE_NAMES.items() if theirs in stored}
        estimator.set_params(**_present(stored, *estimator.get_params(deep=False)))
        estimator._adopt(module)
        return estimator

    def _adopt(self, module: LatentModule) -> None:
        """Set the fitted attributes."""
        schema = module.schema
        self.module_, self.converged_ = module, module.converged
        left_out = [f"{name!r} is left out: it is {why}" for name, why in schema.skipped.items()]
        self.choices_ = [*left_out, *decisions(schema), *choices_of(module)]
        self.n_features_in_ = len(schema.names) or schema.inputs.width
        self.__dict__.pop("feature_names_in_", None)
        if schema.named:
            self.feature_names_in_ = np.array(schema.names, dtype=object)

    def _as_data(self, X: Any) -> Table | Tensor:
        return as_data(X)

    def _read(self, X: Any, keeps_wild_cells: bool = False) -> tuple[Table | None, Tensor]:
        """Return new data as a table, unless it holds images, and as the module's rows."""
        check_is_fitted(self)
        schema, data = self.module_.schema.inputs, self._as_data(X)
        if not isinstance(data, Table):
            is_8_bit = np.ma.isMaskedArray(X) and X.dtype == np.uint8  # until its holes made floats of it
            return None, data / 255 if is_8_bit and schema.is_image and schema.pixel_range == (0, 1) else data
        width = data.frame.shape[1]
        if not (data.named and schema.named) and width not in (self.n_features_in_, schema.width):
            raise InputError(
                f"X has {width} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        if schema.is_image:
            return None, as_images(np.asarray(X).reshape(-1, *schema.shape))
        rows = encode(data, schema.columns, matched(data, schema))
        return data, rows if keeps_wild_cells else schema.without_wild_cells(rows)

    def _as_given(self, rows: pd.DataFrame | np.ndarray) -> Any:
        """Return a DataFrame if the model was fitted on named columns, else an array of the fitted width."""
        schema = self.module_.schema
        if isinstance(rows, np.ndarray) or schema.named:
            return rows
        return rows.reindex(columns=list(schema.names)).to_numpy()

    def save(self, path: str | Path) -> None:
        """Write the fitted model to one file, for `lvm_lightning.load` and for predict.py."""
        check_is_fitted(self)
        self.module_.save(path)


def as_data(X: Any) -> Table | Tensor:
    """Turn an array, tensor or data frame into a table, or into a tensor of images."""
    if isinstance(X, Tensor):
        X = X.detach().cpu()
        X = (X.float() if X.dtype == torch.bfloat16 else X).numpy()
    if not isinstance(X, pd.DataFrame) and hasattr(X, "to_pandas"):  # Polars, Arrow
        X = _as_pandas(X)
    if isinstance(X, pd.DataFrame):
        if X.empty:
            raise InputError(f"X has shape {X.shape}; it needs a row and a column.")
        named = any(isinstance(name, str) for name in X.columns)
        names = column_names("X", list(X.columns) if named else None, X.shape[1])
        return Table(X.set_axis(names, axis=1), named=named)
    if np.ma.isMaskedArray(X):
        X = np.ma.filled(X.astype(float), np.nan)
    if getattr(X, "ndim", 2) in (3, 4):
        return as_images(X)
    with np.printoptions(threshold=6):  # scikit-learn's refusal prints the array
        array = check_array(X, dtype=(np.float64, np.float32), ensure_all_finite=False)
    return Table(pd.DataFrame(array, columns=column_names("X", None, array.shape[1]), copy=False), named=False)


def _as_pandas(X: Any) -> Any:
    """Convert a Polars or Arrow table. Integers with gaps become floats, unless that would round them."""
    frame = X.to_pandas()
    if isinstance(frame, pd.DataFrame) and hasattr(X, "__arrow_c_stream__") and frame.columns.is_unique:
        is_large = frame.select_dtypes(float).abs().max() >= LARGEST_WHOLE
        for name in is_large.index[is_large]:
            if pa.types.is_integer((cells := pa.table(X)[str(name)]).type):
                frame[name] = pd.arrays.ArrowExtensionArray(cells)
    return frame


def as_images(array: np.ndarray) -> Tensor:
    is_wide = array.dtype in (np.uint16, np.uint32, np.uint64)  # torch 2.9 cannot index those
    images = torch.tensor(np.ascontiguousarray(array, np.promote_types(array.dtype, np.int8) if is_wide else None))
    if images.ndim == 4 and images.shape[1] > 4 >= images.shape[3]:
        raise InputError(f"X has shape {array.shape}; put the channels first, with X.transpose(0, 3, 1, 2).")
    return images[:, None] if images.ndim == 3 else images


def seed_of(random_state: Any) -> int | None:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    return int(random_state.integers(2**31 - 1)) if isinstance(random_state, np.random.Generator) else random_state


def _in_our_words(message: str) -> str:
    """Use scikit-learn's name for the number of latent dimensions. A user's quoted column of that name stays."""
    return re.sub(r"(?<!')\blatent_dim\b", "n_components", message)


def _present(given: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}
