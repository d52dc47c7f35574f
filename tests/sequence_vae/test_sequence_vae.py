import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import lvm_lightning as lvm
from lvm_lightning.data import pendulum
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.series.windows import Tiling
from lvm_lightning.data.window_batches import window_loaders
from lvm_lightning.errors import InputError
from lvm_lightning.sequence_vae import gp_dynamics
from lvm_lightning.sequence_vae.dynamics import Messages

from trainers import own_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BRIEF = {"hidden": [8], "max_epochs": 1, "eval_samples": 8, "random_state": 0}
DYNAMICS = ["kalman", "gp"]


def waves(series=6, steps=20, width=3, missing=0.3, seed=0):
    generator = np.random.default_rng(seed)
    x = np.sin(generator.uniform(0, 6, (series, 1, 1)) + np.arange(steps)[:, None] / 3 + np.arange(width))
    x += generator.normal(0, 0.2, x.shape)
    x[:, 1:][generator.random((series, steps - 1)) < missing] = np.nan
    return x


def long_table(x):
    series, step = np.indices(x.shape[:2]).reshape(2, -1)
    return pd.DataFrame(x.reshape(len(step), -1)).add_prefix("x").assign(unit=series, t=step)


def linear_parts(module):
    """C, the offset and the noise's variances of a linear decoder, in the data's units."""
    offset = module.decode(torch.zeros(1, module.latent_dim))[0]
    block = module.likelihood.blocks[0]
    noise = (block.location_and_log_scale(offset)[1].exp() * block.standardizer.unit).square().detach()
    return (module.decode(torch.eye(module.latent_dim)) - offset).T, offset, noise


def exact_kalman(module, x):
    (C, offset, noise), (A, Q) = linear_parts(module), (m.detach() for m in module.prior.matrices())
    C, start = np.pad(C, ((0, 0), (0, len(A) - C.shape[1]))), {"initial_mean": 0, "initial_covariance": 1}
    matrices = {"transition_matrix": A, "transition_covariance": Q, "observation_matrix": C, "offset": offset}
    return lvm.StateSpaceModel(**matrices, **start, observation_covariance=noise, group="unit", time="t").fit(
        long_table(x)
    )


class Conjugate(torch.nn.Module):
    """The messages that a linear decoder with Gaussian noise calls for, given complete steps."""

    def __init__(self, module):
        super().__init__()
        (C, offset, noise), units = linear_parts(module), module.likelihood.blocks[0].standardizer
        self.root = torch.linalg.cholesky((C.T / noise) @ C).T
        self.gain, self.units, self.offset = torch.linalg.solve(self.root.T, C.T / noise), units, offset

    def forward(self, features):
        y = (self.units.undo(features[:, : len(self.offset)]) - self.offset) @ self.gain.T
        return Messages(y, self.root.expand(len(y), -1, -1))


def bound_of(module, x, monkeypatch):
    monkeypatch.setattr("lvm_lightning.sequence_vae.module._VALIDATION_DRAWS", 2000)
    with torch.no_grad():
        return module.objective(torch.tensor(x))["objective"].item()


def test_with_exact_messages_it_is_the_kalman_model(monkeypatch):
    x = waves()
    model = lvm.SequenceVAE(2, **BRIEF | {"hidden": [], "eval_samples": 1000}).fit(x)
    module, table, seen = model.module_, long_table(x), ~np.isnan(x[..., 0]).ravel()
    module.encoder, exact = Conjugate(module), exact_kalman(module, x)
    scores = exact.score_samples(table)
    assert bound_of(module, x, monkeypatch) == pytest.approx(scores[seen].mean(), abs=0.01)
    np.testing.assert_allclose(model.score_samples(x).ravel(), scores, atol=0.01)
    for ours, theirs in zip(model.transform(x, return_std=True), exact.smooth(table, return_std=True), strict=True):
        np.testing.assert_allclose(ours.reshape(-1, 2), theirs[:, :2], atol=1e-4)
    for ours, theirs in zip(model.impute(x, return_std=True), exact.impute(table, return_std=True), strict=True):
        np.testing.assert_allclose(ours.reshape(-1, 3), theirs.iloc[:, :3], atol=0.01)
    ours, theirs = (own.forecast(4, data, return_std=True, interval=0.8) for own, data in ((model, x), (exact, table)))
    np.testing.assert_allclose(np.reshape(ours, (4, -1, 3))[:2], theirs[:2], atol=0.01)
    assert np.abs(np.reshape(ours, (4, -1, 3))[2:] - theirs[2:]).mean() < 0.1 * theirs[1].mean(axis=None)


def test_with_exact_messages_it_is_the_gp_at_uneven_times(monkeypatch):
    generator = np.random.default_rng(0)
    times = np.sort(generator.uniform(0, 40, 40))
    table = pd.DataFrame({"t": times, "y": np.sin(times / 2) + generator.normal(0, 0.2, 40)})
    options = BRIEF | {"hidden": [], "eval_samples": 1000, "kernel": "matern32(variance=1, lengthscale=3)"}
    model = lvm.SequenceVAE(dynamics="gp", time="t", time_step=1, **options).fit(table)
    module = model.module_
    (slope,), (offset,), (noise,) = (part.flatten().tolist() for part in linear_parts(module))
    module.encoder = Conjugate(module)
    kernel = f"matern32(variance={slope**2}, lengthscale=3)"
    exact = lvm.GPRegressor(kernel=kernel, noise_variance=noise, mean="zero").fit(table[["t"]], table["y"] - offset)

    evidence = exact.log_marginal_likelihood_ / 40
    monkeypatch.setattr("lvm_lightning.sequence_vae.module._VALIDATION_DRAWS", 2000)
    assert module.objective(model._read(table)[1])["objective"].item() == pytest.approx(evidence, abs=0.01)
    assert model.score(table) == pytest.approx(evidence, abs=0.01)
    np.testing.assert_allclose(slope * model.transform(table)[:, 0], exact.predict(table[["t"]]), atol=1e-4)
    mean, std = model.forecast(3, table, return_std=True)
    np.testing.assert_allclose(mean.index, times[-1] + np.arange(1, 4))
    theirs = exact.predict(mean.index.to_frame(), return_std=True)
    np.testing.assert_allclose([mean["y"] - offset, std["y"]], theirs, atol=0.01)


def test_training_fills_a_pendulums_gaps_better_than_interpolation_with_honest_intervals():
    generator = np.random.default_rng(0)
    signal = pendulum.sensors(pendulum.angles(60, 40, generator))
    noisy = signal + generator.normal(0, 0.05, signal.shape)
    gaps = np.broadcast_to(generator.random((60, 40, 1)) < 0.4, signal.shape)
    x = np.where(gaps, np.nan, noisy)
    mean, std = lvm.SequenceVAE(2, dynamics="gp", hidden=[32, 32], random_state=0).fit(x[:40]).impute(x[40:], True)
    lines = np.array([pd.DataFrame(own).interpolate(limit_direction="both") for own in x[40:]])
    ours, theirs = (np.square(own - signal[40:])[gaps[40:]].mean() ** 0.5 for own in (mean, lines))
    assert ours < theirs / 2
    assert 0.85 < (np.abs(mean - noisy[40:]) < 1.645 * std)[gaps[40:]].mean() < 0.95


@pytest.fixture(scope="module", params=DYNAMICS)
def model(request):
    return lvm.SequenceVAE(2, dynamics=request.param, **BRIEF).fit(waves())


def test_a_score_and_a_forecast_use_no_later_step(model):
    x = waves(missing=0, seed=1)
    changed = np.concatenate([x[:, :12], -x[:, 12:]], 1)
    np.testing.assert_allclose(model.score_samples(x)[:, :12], model.score_samples(changed)[:, :12], atol=1e-5)
    cut = np.where(np.arange(20)[:, None] < 12, x, np.nan)
    np.testing.assert_allclose(model.forecast(8, x[:, :12]), model.impute(cut)[:, 12:], atol=1e-5)
    np.testing.assert_allclose(model.forecast(3), model.forecast(3, waves()), atol=1e-5)


def test_series_of_different_lengths_answer_as_they_do_alone(model):
    series = [own[: 5 + 3 * j] for j, own in enumerate(waves(4))]
    series[1][2, 0] = series[3][:] = np.nan
    for verb in (model.transform, model.impute, model.score_samples, model.reconstruct):
        for together, own in zip(verb(series), series, strict=True):
            np.testing.assert_allclose(together, verb(own[None])[0], atol=1e-5)


def test_draws_are_whole_paths_with_the_posteriors_spread(model, monkeypatch):
    x = torch.tensor(waves(1, 10, missing=0.5))
    module, (mean, std), correlations = model.module_, model.module_.embed(x), []
    for block in 10, 4:
        monkeypatch.setattr(gp_dynamics, "_BLOCK", block)
        with torch.no_grad():
            paths = module.prior.draw(module._evidence(x.expand(300, -1, -1))[1]).view(300, 10, 2)
        assert ((paths.mean(0) - mean).abs() < 0.25 * std).all() and (paths.std(0) / std - 1).abs().max() < 0.2
        correlations.append(paths[..., 0].T.corrcoef().diagonal(1))
    assert correlations[0].mean() > 0.3 and (correlations[0] - correlations[1]).abs().max() < 0.2
    first, second = model.impute(x.numpy(), draws=2)
    np.testing.assert_array_equal(first == second, ~x.isnan())


@settings(max_examples=30)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(2, 9), st.booleans(), st.integers(0, 99))
def test_windows_hold_each_step_once_and_stay_within_a_series(lengths, size, any_times, seed):
    torch.manual_seed(seed)
    places = torch.cat([torch.arange(length) for length in lengths])
    steps = torch.column_stack([(places == 0).cumsum(0), places]).double()
    steps[1:][torch.rand(len(steps) - 1) < 0.4] = torch.nan
    tiling = Tiling.of_all(Sequences(steps, places == 0, places), size, any_times)
    assert tiling.windows().rows.equal(steps[~steps[:, 0].isnan()])
    for windows in tiling.windows(), tiling.windows(shifts=torch.randint(-size, size, (len(tiling),))):
        assert windows.times.shape[1] <= size
        for rows, times in zip(windows.spread(windows.rows, torch.nan), windows.times, strict=True):
            seen = ~rows[:, 0].isnan()
            assert len(rows[seen, 0].unique()) <= 1 and (rows[seen, 1] - rows[:1, 1]).equal(times[seen])
            assert any_times or times[seen].equal(seen.nonzero()[:, 0].double())


def test_the_steps_that_decide_when_to_stop_are_not_trained_on_and_a_batch_does_not_grow(model):
    needs, sizes = model.module_.needs, []
    for steps in 1000, 10_000:
        splits = model._splits(waves(1, steps), needs)[0]
        loaders = window_loaders(splits, needs, 256).values()
        train, held = ({row for batch in loader for row in batch.rows[:, 0].tolist()} for loader in loaders)
        assert not train & held and len(held) == pytest.approx(0.1 * len(splits.train), rel=0.2)
        sizes.append(max(batch.times.numel() for batch in next(iter(loaders))))
    assert max(sizes) < 500


@pytest.mark.parametrize("dynamics", DYNAMICS)
def test_a_long_table_of_any_columns_is_answered_in_its_own_order(dynamics, tmp_path):
    x, generator = waves(missing=0), np.random.default_rng(0)
    table = long_table(x).assign(t=lambda own: pd.Timestamp("2024-01-01") + pd.to_timedelta(own["t"], "h"))
    table = table.assign(
        x0=np.exp(table["x0"]), x1=generator.poisson(3, 120), x2=np.where(table["x2"] > 0, "up", "down")
    )
    table.loc[[3, 50], ["x0", "x2"]] = np.nan
    table = table.sample(100, random_state=0)
    types = {"x0": "positive", "x1": "count"}
    lvm.SequenceVAE(dynamics=dynamics, time="t", group="unit", column_types=types, **BRIEF).fit(table).save(
        tmp_path / "m"
    )
    model = lvm.load(tmp_path / "m")
    filled = model.impute(table)
    assert filled.notna().all(axis=None) and (filled["x0"] > 0).all()
    pd.testing.assert_frame_equal(model.impute(table.sort_index()), filled.sort_index(), atol=1e-5)
    mean, lower, upper = model.forecast(2, interval=0.9)
    assert mean.index[0] == ("0", table.query("unit == 0")["t"].max() + pd.Timedelta(hours=1))
    assert (lower["x0"] > 0).all() and (lower["x1"] < upper["x1"]).all() and set(mean["x2"]) <= {"up", "down"}
    assert list(model.sample(4)) == ["x0", "x1", "x2"]


@pytest.mark.parametrize("likelihood", ["student_t", "negative_binomial"])
def test_it_takes_the_shared_likelihoods(likelihood):
    x = np.round(5 * np.exp(waves()))
    x[0, 0, 1] = np.nan
    model = lvm.SequenceVAE(likelihood=likelihood, **BRIEF).fit(x)
    assert (model.score_samples(x)[~np.isnan(x[..., 0])] < 0).all() and model.impute(x).min() >= 0
    assert model.forecast(2).shape == (6, 2, 3) and np.isfinite(model.reconstruct(x)).all()


@pytest.mark.parametrize("shape", [(3,), (4, 5), (3, 4, 5)], ids=["vectors", "grey", "colour"])
def test_predict_gives_the_estimators_answers_for_an_array(shape, run, command, tmp_path):
    x = waves(width=int(np.prod(shape))).reshape(6, 20, *shape)
    x[0, 0, 0] = np.nan
    np.save(path := tmp_path / "x.npy", x)
    options = "model.dynamics=gp", "model.hidden=[8]", "trainer.max_epochs=1", "data.test_fraction=0.2"
    folder, _ = run("model=sequence_vae", "data=series", f"data.path={path}", *options)
    assert all(title in (folder / "report.html").read_text() for title in ("Paths in", "Filled gaps", "Forecast"))
    model = lvm.load(folder / "model.ckpt")

    def predicted(task, name, *more):
        done = command(
            "predict", tmp_path, f"checkpoint={folder / 'model.ckpt'}", f"task={task}", f"output={name}", *more
        )
        assert done.returncode == 0, done.stderr
        return np.load(tmp_path / name) if name.endswith("npy") else pd.read_csv(tmp_path / name)

    for task, expected in {"impute": model.impute(x), "forecast": model.forecast(12, x)}.items():
        found = predicted(task, "out.npy" if len(shape) > 1 else "out.csv", f"input={path}")
        found = found if len(shape) > 1 else found[["x0", "x1", "x2"]].to_numpy().reshape(expected.shape)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    scores = predicted("score", "out.csv", f"input={path}")
    np.testing.assert_allclose(scores.pivot(index="series", columns="step"), model.score_samples(x), atol=1e-4)
    assert model.impute(x, draws=1)[0].shape == x.shape and model.forecast(2).shape == (6, 2, *shape)


def test_compare_ranks_it_beside_the_kalman_model(run, command, tmp_path):
    folders = [
        run("model=sequence_vae", "data=seasons", "trainer.max_epochs=1", "report=false")[0],
        run("model=kalman", "model.latent_dim=3", "model.max_iter=30", "report=false")[0],
    ]
    done = command("compare", tmp_path, *folders)
    assert done.returncode == 0, done.stderr
    ranked = [line.split() for line in done.stdout.splitlines() if line.split()[:1] in (["1"], ["2"])]
    assert "kalman" in ranked[0] and "sequence_vae" in ranked[1], done.stdout


def test_a_users_own_trainer_takes_videos_and_forecasts_after_given_ones():
    x, module = torch.rand(6, 10, 4, 4), lvm.models.SequenceVAEModule(hidden=[8])
    own_trainer(max_epochs=1).fit(module, DataLoader(x, 3, shuffle=True))
    assert module.forecast(2, x)[0].shape == (6, 2, 1, 4, 4)
    with pytest.raises(InputError, match="give the series that the forecast is to follow"):
        module.forecast(2)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"kernel": "rbf"}, waves(), "kernel=rbf applies only with dynamics=gp"),
        ({"group": "unit"}, waves(), "group applies only to a table"),
        ({"time": "t"}, pd.DataFrame({"t": [0, 1, 2, 3.4], "y": [1, 3, 2, 5]}), "dynamics=gp takes uneven times"),
        ({}, [np.ones((3, 2)), np.ones((3, 4))], "steps are all vectors, or all pictures, of one shape"),
        ({}, np.ones((2, 3, 8, 8, 3)), "put their channels first"),
        ({}, np.full((2, 3, 2), np.inf), "has an infinite value"),
        ({"dynamics": "gp", "window": 10**6}, waves(), "lower the largest of these"),
    ],
)
def test_mistakes_are_named(options, data, message):
    with pytest.raises(InputError, match=message):
        lvm.SequenceVAE(**options, **BRIEF).fit(data)


@pytest.mark.parametrize(("shape", "given", "rate"), [((3,), None, 0.01), ((4, 4), None, 0.003), ((4, 4), 0.02, 0.02)])
def test_pictures_get_a_lower_learning_rate_unless_one_is_given(shape, given, rate):
    x = np.random.default_rng(0).normal(size=(4, 12, *shape))
    model = lvm.SequenceVAE(1, hidden=[4], lr=given, max_epochs=1).fit(x)
    assert model.module_.history["lr"][0] == pytest.approx(rate)
