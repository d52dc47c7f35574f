"""Teaching a fitted conditional VAE new levels of its conditions, as scArches does (Lotfollahi et al., 2022).

A level is one input of each network. Only the weights from the new inputs are trained, among them a gain for each
value that the encoder sees and an offset for each that the decoder gives. Those inputs are 0 in the rows of any other
level, whose answers therefore stay as they were.
"""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lvm_lightning.core.training import storage
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.gradient import GradientModule
from lvm_lightning.data.columns.levels import categories_of, position_of
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Column, Needs
from lvm_lightning.data.splits.new_levels import with_levels_of
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import InputError
from lvm_lightning.parts import conditions
from lvm_lightning.parts.networks import Centre, first_layer
from lvm_lightning.parts.priors import takes_condition
from lvm_lightning.vae.module import VAEModule

_RATE = 0.02  # few weights are trained, and each must move as far as a whole fit moved its like


def with_new_levels(columns: Sequence[Column], given: Table) -> tuple[Column, ...]:
    """Return the conditions with the table's levels that have not been learned among their `later` ones."""
    extended = []
    for column in columns:
        if column.categories:
            cells = given.frame[given.find(column.name, "the model")]
            wider = with_levels_of(cells, column)
            places = {position_of(level, wider.categories) for level in categories_of(cells)}
            unlearned = *column.unchosen, *range(len(column.categories), len(wider.categories))
            if learned := tuple(k for k in unlearned if k in places):
                unchosen = tuple(k for k in column.unchosen if k not in learned)
                column = replace(wider, kind="categorical", unchosen=unchosen, later=column.later + learned)
        extended.append(column)
    if tuple(extended) == tuple(columns):
        names = ", ".join(repr(column.name) for column in columns)
        raise InputError(f"X has no level of {names} that the model has not learned; use the model as it is.")
    return tuple(extended)


def extended(model: VAEModule, splits: Splits, **settings: Any) -> VAEModule:
    """Return a copy of the model that has learned the new levels in the schema of `splits`, from its rows."""
    own = model._own_parts()
    for name in (name for name in ("encoder", "decoder", "prior") if name in own):
        if name != "prior" or takes_condition(model.prior):
            raise InputError(f"extend cannot give your own {name} more inputs; fit again, with the rows of all levels.")
    wider, is_new = _widened(model, splits.schema.conditions)
    _centre_new_levels(wider, splits.train, is_new)
    layers = _conditioned_layers(wider)
    modes = {weight: weight.requires_grad for weight in wider.parameters()}
    wider.requires_grad_(False)
    for layer in layers:
        places = is_new.nonzero()[:, 0] + layer.weight.shape[1] - len(is_new)
        parametrize.register_parametrization(layer, "weight", _NewInputs(layer.weight, places))
    fit(learning := _Learning(wider), splits, review=False, **settings)
    for layer in layers:
        parametrize.remove_parametrizations(layer, "weight")
    for weight, mode in modes.items():
        weight.requires_grad_(mode)
    wider.converged, wider.trainer = model.converged and learning.converged, None  # type: ignore[assignment]
    return wider.eval()


def _conditioned_layers(model: VAEModule) -> list[Any]:
    """Return the layers whose last inputs are the coded condition."""
    networks = model.encoder, model.decoder, *([model.prior] if takes_condition(model.prior) else [])
    return [*map(first_layer, networks), *(own for own in networks if isinstance(own, conditions.LaterLevels))]


def _widened(model: VAEModule, columns: Sequence[Column]) -> tuple[VAEModule, Tensor]:
    """Return a copy with these conditions, in which each new level acts as the average one.

    Also say of each input of the coded condition whether it is to be learned.
    """
    blocks, is_new = [], []
    for old, new in zip(model.schema.conditions, columns, strict=True):
        block = torch.eye(conditions.width_of([old]), conditions.width_of([new]))
        if learned := list(new.later[len(old.later) :]):
            block[:, learned] = torch.tensor(conditions.average_level(old))[:, None]
        blocks.append(block)
        is_new += [k in learned for k in range(block.shape[1])]
    coding, names = torch.block_diag(*blocks), {part: name for name, part in model.named_modules()}
    weights = {key: value.cpu().clone() for key, value in model.state_dict().items()}
    centre = next(part for part in model.encoder.modules() if isinstance(part, Centre))
    changed = {f"{names[layer]}.weight": (1, coding) for layer in _conditioned_layers(model)}
    # A new input is centred at 0, so that it adds nothing where it is 0.
    changed[f"{names[centre]}.mean"] = 0, torch.block_diag(*(torch.eye(*block.shape) for block in blocks))
    for key, (axis, matrix) in changed.items():
        others, of_levels = weights[key].movedim(axis, -1).tensor_split([-len(matrix)], -1)
        weights[key] = torch.cat([others, of_levels @ matrix.to(of_levels)], -1).movedim(-1, axis).contiguous()
    if not isinstance(model.encoder, conditions.LaterLevels):  # which from now on holds each network
        weights = {re.sub(r"^(encoder|decoder)\.", r"\1.network.", key): value for key, value in weights.items()}
    options: dict[str, Any] = storage.options_of(model) | copy.deepcopy(model._own_parts())
    wider, schema = type(model)(**options), replace(model.schema, conditions=tuple(columns))
    wider._restore(copy.deepcopy(model._description()) | {"schema": schema.to_dict()}, weights)
    wider.load_state_dict(wider.state_dict() | weights)
    return wider, torch.tensor(is_new)


@torch.no_grad()
def _centre_new_levels(model: VAEModule, train: Part, is_new: Tensor) -> None:
    """Start a dense encoder as if each new level had the training rows' mean, or z would take up the difference."""
    if not isinstance(layer := _conditioned_layers(model)[0], nn.Linear):
        return
    centre = next(part for part in model.encoder.modules() if isinstance(part, Centre))
    features, width = model.observation_model.features(model._observe(train.rows)), len(centre.mean) - len(is_new)
    levels = model._coded(train.conditions, len(train))[:, is_new]  # type: ignore[index]
    shifts = torch.linalg.pinv(levels) @ (features.flatten(1) - centre.mean[:width])
    layer.weight[:, width + is_new.nonzero()[:, 0]] -= layer.weight[:, :width] @ shifts.T


class _NewInputs(nn.Module):
    """Makes a layer's weights from some of its inputs the only ones that are trained."""

    places: Tensor

    def __init__(self, weight: Tensor, places: Tensor) -> None:
        super().__init__()
        self.register_buffer("places", places)
        self.trained = nn.Parameter(weight.detach()[:, places].clone())

    def forward(self, weight: Tensor) -> Tensor:
        return weight.index_copy(1, self.places, self.trained)


class _Learning(GradientModule):
    """Maximizes a model's ELBO in its trainable weights. None of the model's own updates and schedules runs."""

    needs = Needs(conditions=True)

    def __init__(self, model: VAEModule) -> None:
        super().__init__(lr=_RATE)
        self.model, self.name = model, model.name  # type: ignore[misc]

    def objective(self, x: Tensor, condition: Any = None) -> Tensor:
        return self.model.elbo(x, 1, condition)
