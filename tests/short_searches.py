"""Fewer steps of the inner searches and samplers, for tests that hold two routes equal and judge no accuracy."""

from operator import attrgetter

import lvm_lightning.models  # which imports all the modules below

SHORTER = {
    "gp.draws._STEPS_PER_DIRECTION": 2,
    "kalman.candidates._FIRST_ROUND": 64,
    "kalman.candidates._SECOND_ROUND": 64,
    "linear.factor_gibbs._BURN_IN": 4,
    "linear.factor_gibbs._SWEEPS": 16,
    "linear.factor_search._MOST_STARTS": 8,
    "linear.factor_search._REFINEMENTS": 1,
    "mixture.moves._SPLIT_STEPS": 6,
    "parts.posteriors._REFINING_STEPS": 4,
}


def in_force():
    return {name: attrgetter(name)(lvm_lightning) for name in SHORTER}


DEFAULTS = in_force()


def put_in_force(patch, values):
    for name, value in values.items():
        patch.setattr(f"lvm_lightning.{name}", value)
