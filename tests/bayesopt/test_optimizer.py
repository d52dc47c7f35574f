import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from lvm_lightning.bayesopt import Categorical, Integer, Optimizer, Real, acquisition, minimize
from lvm_lightning.bayesopt.acquisition import log_improvement
from lvm_lightning.errors import InputError

BOX = {"x": (-2.0, 2.0), "y": (-2.0, 2.0)}


def bowl(x, y):
    return (x - 0.5) ** 2 + 2 * (y + 1) ** 2


@pytest.mark.parametrize("z", [15.0, 9.9, 4.0, 0.0, -1.0, -8.0, -40.0, -500.0])
def test_log_expected_improvement_against_quadrature(z):
    area = integrate.quad(lambda t: t * np.exp(t * z - t * t / 2), 0, 40 / max(1, -z), epsabs=0)[0]
    point = torch.tensor(z, dtype=torch.float64, requires_grad=True)
    value = log_improvement(point)
    assert value.item() == pytest.approx(np.log(area) + stats.norm.logpdf(z), abs=1e-9)
    slope = math.exp(stats.norm.logcdf(z) - value.item())
    assert torch.autograd.grad(value, point)[0].item() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("acquisition", ["ei", "ucb", "thompson"])
def test_each_acquisition_finds_the_bottom(acquisition):
    # 20 random points come this close once in 1,000 times.
    assert minimize(bowl, BOX, 20, acquisition=acquisition).best.value < 1e-3


def test_seven_a_restart_and_eight_more_equal_fifteen(tmp_path):
    space = BOX | {"n": Integer(1, 40, log=True), "kind": ["a", "=b", 0.5]}

    def f(x, y, n, kind):
        return math.nan if x < -1 else bowl(x, y) + abs(math.log(n / 7)) + (kind != "a")

    minimize(f, space, 7, log=tmp_path / "parts.csv")
    minimize(f, space, 15, log=tmp_path / "parts.csv")
    whole = minimize(f, space, 15, log=tmp_path / "whole.csv")
    assert len(whole.trials) == 15 and not all(trial.succeeded for trial in whole.trials)
    assert (tmp_path / "parts.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()


@pytest.mark.parametrize("seed", range(2))
def test_a_function_that_fails_on_a_third_of_its_box(seed):
    def f(x, y):
        if y < -2 / 3:
            raise RuntimeError("no reading")
        return (x - 0.5) ** 2 + (y + 0.3) ** 2

    with pytest.warns(UserWarning, match="no reading"):
        result = minimize(f, BOX, 25, seed=seed)
    assert result.best.value < 1e-3
    assert sum(not trial.succeeded for trial in result.trials[5:]) < 20 / 3


def test_all_kinds_of_parameter_together():
    space = {"rate": Real(1e-5, 1, log=True), "n": Integer(1, 30), "kind": Categorical(["a", "b", "c"])}
    best = minimize(
        lambda rate, n, kind: math.log10(rate / 1e-3) ** 2 + (n - 12) ** 2 / 20 + 2 * (kind != "b"), space, 30
    ).best
    assert (best.params["n"], best.params["kind"]) == (12, "b") and best.params["rate"] == pytest.approx(1e-3, rel=0.2)


def test_a_noiseless_point_is_never_proposed_twice():
    result = minimize(lambda n, on: n + on, {"n": Integer(0, 4), "on": [False, True]}, 30)
    assert sorted(tuple(trial.params.values()) for trial in result.trials) == [
        (n, on) for n in range(5) for on in (0, 1)
    ]
    with pytest.raises(InputError, match="All 10 points"):
        result.ask()
    at_the_edge = minimize(lambda x: x, {"x": (0.0, 1.0)}, 14)
    assert len({trial.params["x"] for trial in at_the_edge.trials}) == 14 and at_the_edge.best.value == 0


def test_batches_and_pending_points_keep_apart():
    optimizer = minimize(lambda x, y: math.sin(3 * x) + math.cos(4 * y), BOX, 8)
    points = np.array([list(params.values()) for params in (*optimizer.ask(3), optimizer.ask())])
    assert min(np.linalg.norm(a - b) for i, a in enumerate(points) for b in points[:i]) > 0.05
    assert [trial.value for trial in optimizer.trials[8:]] == [None] * 4


def test_with_noise_the_best_is_not_the_luckiest():
    optimizer, generator = Optimizer({"x": (0.0, 1.0)}, maximize=True, noisy=True), np.random.default_rng(0)
    for x in np.linspace(0, 1, 41):
        optimizer.tell({"x": x}, -4 * (x - 0.7) ** 2 + generator.normal(0, 0.25))
    optimizer.tell({"x": 0.3}, 0.8)
    assert abs(optimizer.best.params["x"] - 0.7) < 0.15 and abs(optimizer.ask()["x"] - 0.7) < 0.2


@pytest.mark.parametrize("acquisition", ["ei", "ucb", "thompson"])
def test_a_constraint_moves_the_best_to_its_edge(acquisition, tmp_path):
    def f(x, y):
        return bowl(x, y), {"sum": 1000 * (x + y)}

    options = {"constraints": {"sum": (1000, None)}, "acquisition": acquisition, "log": tmp_path / "trials.csv"}
    result = minimize(f, BOX, 20, **options)
    assert 1.5 <= result.best.value < 1.55 and result.best.outcomes["sum"] >= 1000  # by Lagrange, 1.5 at (1.5, -0.5)
    again = Optimizer(BOX, **options)
    assert again.best.params == result.best.params and again.best.outcomes == pytest.approx(result.best.outcomes)


def test_a_narrow_feasible_region_is_found_from_outside():
    limits = {"distance": {"high": 0.01}}
    result = minimize(lambda x, y: (0, {"distance": bowl(x, y)}), BOX, 18, constraints=limits)
    assert min(trial.outcomes["distance"] for trial in result.trials[:5]) > 0.01 >= result.best.outcomes["distance"]


@pytest.mark.parametrize("beyond", [math.inf, None, 1e6])
def test_an_outcome_that_is_endless_unknown_or_far_marks_its_region(beyond, tmp_path):
    options = {"constraints": {"c": {"high": 90}}, "log": tmp_path / "log.csv"}
    result = minimize(lambda x: (-x, {"c": beyond if x > 0.6 else math.exp(9 * x)}), {"x": (0.0, 1.0)}, 14, **options)
    assert result.best.params["x"] == pytest.approx(0.5, abs=0.02)
    assert {t.outcomes.get("c") for t in Optimizer({"x": (0.0, 1.0)}, **options).trials if t.params["x"] > 0.6} == {
        beyond
    }
    assert len(minimize(lambda x: (x, {"c": None}), {"x": (0.0, 1.0)}, 7, constraints={"c": (0, 1)}).trials) == 7


def test_none_is_a_choice_and_survives_the_log(tmp_path):
    space = {"penalty": [None, "l1", 0]}
    assert (
        minimize(lambda penalty: penalty is not None, space, 3, log=tmp_path / "log.csv").best.params["penalty"] is None
    )
    assert Optimizer(space, log=tmp_path / "log.csv").best.params == {"penalty": None}


@pytest.mark.parametrize("leaves", [True, False])
def test_a_spent_basin_is_left_for_the_best_trial_outside_it(leaves, monkeypatch):
    """The first well ignores two parameters, so its model does too, and sees no reason to look for the second."""

    def wells(x):
        return -np.exp(-20 * np.square(x[:2] - 0.8).sum()) - 1.5 * np.exp(-8 * np.square(x - 0.25).sum())

    monkeypatch.setattr(acquisition, "_MOST_BASINS", acquisition._MOST_BASINS * leaves)
    optimizer, points = Optimizer(dict.fromkeys("abcd", (0.0, 1.0))), np.random.default_rng(0).random((40, 4))
    points[15:, :2] = 0.8 + (points[15:, :2] - 0.5) * np.geomspace(0.5, 0.005, 25)[:, None]
    for x in points:
        optimizer.tell(dict(zip("abcd", x, strict=True)), wells(x))
    for _ in range(9):
        optimizer.tell(params := optimizer.ask(), wells(np.array([*params.values()])))
    elsewhere = [trial.value for trial in optimizer.trials[40:] if abs(trial.params["a"] - 0.8) > 0.2]
    assert len(elsewhere) <= 6 and (min(elsewhere, default=0) < -0.4) == leaves


def test_units_change_nothing():
    plain, scaled = (minimize(lambda x, y, k=k: k * bowl(x, y) + 5 * k, BOX, 7).trials[-1].params for k in (1, 1e6))
    assert scaled == pytest.approx(plain, abs=1e-4)


@settings(max_examples=15)
@given(st.floats(1e-6, 1e6), st.floats(1.01, 1e4), st.booleans(), st.integers(1, 7), st.integers(0, 99))
def test_proposals_stay_in_their_ranges(low, ratio, log, step, seed):
    space = {"a": Real(low, low * ratio, log=log), "b": Integer(3, 30, log=log, step=step)}
    for trial in minimize(lambda a, b: b - a / low, space, 7, seed=seed).trials:
        assert low <= trial.params["a"] <= low * ratio and trial.params["b"] in range(3, 31, step)


def test_it_leaves_the_generator_alone():
    before = torch.get_rng_state()
    minimize(bowl, BOX, 7)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Optimizer({"x": (1, 0)}), "x: The range from 1 to 0"),
        (lambda: Real(0, 1, log=True), "make low positive"),
        (lambda: Optimizer({"x": 3}), "x is 3; give a Real"),
        (lambda: Optimizer(BOX).tell({"x": 0}, 1), "parameters lack"),
        (lambda: Optimizer(BOX).tell({"x": 0, "y": 0}, [1, 2]), "must be one number"),
        (lambda: Optimizer(BOX, constraints={"a": 3}), "give a low, a high or both"),
        (lambda: Optimizer(BOX, constraints={"a": (3, 1)}), "leaves no room"),
        (lambda: Optimizer(BOX, constraints={"a": (0, 1)}).tell({"x": 0, "y": 0}, 1), "dict of the constraints"),
        (lambda: Optimizer(BOX).tell({"x": 0, "y": 0}, 1, {"a": 1}), "dict of the constraints"),
        (lambda: minimize(lambda x, y: (x, {"a": 2}), BOX, 7, constraints={"a": (0, 1)}).best, "No trial has met"),
        (lambda: Optimizer(BOX).best, "No trial has succeeded"),
        (lambda: minimize(lambda x, y: None, BOX, 3), "All 3 trials failed"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
