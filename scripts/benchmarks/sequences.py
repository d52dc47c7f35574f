"""The sequence VAE beside interpolation, the Kalman model and a VAE of single steps.

python scripts/benchmarks/sequences.py systems [pendulum video lorenz]
python scripts/benchmarks/sequences.py weather weather.csv
python scripts/benchmarks/sequences.py linear
python scripts/benchmarks/sequences.py growth
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
import torch
from harness import in_fresh_process, memory_mb, print_machine, reset_peak_memory

import lvm_lightning as lvm
from lvm_lightning.data import pendulum
from lvm_lightning.sequence_vae import module as module_of_sequences

Z_90 = 1.6448536
SERIES, NEW_SERIES, STEPS, MISSING = 100, 30, 60, 0.4


def pendulum_sensors(count: int, generator: np.random.Generator) -> np.ndarray:
    return pendulum.sensors(pendulum.angles(count, STEPS, generator))


def video(count: int, generator: np.random.Generator) -> np.ndarray:
    """A ball on springs that stiffen as they stretch, in pictures of 16 x 16 pixels."""
    place, speed, path = generator.uniform(-1, 1, (count, 2)), generator.uniform(-0.5, 0.5, (count, 2)), []
    for _ in range(STEPS):
        path.append(place)
        for _ in range(10):
            force = -place * ([0.5, 0.8] + 0.5 * np.square(place).sum(1, keepdims=True))
            speed = speed + 0.03 * force + generator.normal(0, 0.005, speed.shape)
            place = place + 0.03 * speed
    x, y = np.exp(-0.5 * np.square((np.stack(path, 1).T[..., None] - np.linspace(-1.8, 1.8, 16)) / 0.4))
    return (x[..., None] * y[..., None, :]).swapaxes(0, 1)


def lorenz(count: int, generator: np.random.Generator) -> np.ndarray:
    """Lorenz's attractor at steps of 0.05, through twelve sensors that saturate."""
    state, path = generator.normal([0, 0, 25], 8, (count, 3)).T, []
    for _ in range(100 + STEPS):
        path.append(state.T)
        for _ in range(25):
            x, y, z = state
            state = state + 0.002 * np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])
    weights = np.random.default_rng(0).normal(size=(4, 12))
    return np.tanh((np.stack(path[100:], 1) - [0, 0, 24]) / 8 @ weights[:3] + weights[3])


SYSTEMS = {"pendulum": pendulum_sensors, "video": video, "lorenz": lorenz}


def simulated(name: str, count: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the signal, its noisy readings, and those with steps missing."""
    generator = np.random.default_rng(seed)
    signal = SYSTEMS[name](count, generator)
    noisy = signal + generator.normal(0, 0.05, signal.shape)
    gappy = noisy.copy()
    gappy[generator.random(signal.shape[:2]) < MISSING] = np.nan
    return signal, noisy, gappy


def interpolated(series: np.ndarray) -> np.ndarray:
    flat = [pd.DataFrame(own.reshape(len(own), -1)).interpolate(limit_direction="both") for own in series]
    return np.reshape(flat, series.shape)


def long_table(series: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame(series.reshape(series.shape[0] * series.shape[1], -1)).add_prefix("x")
    return table.assign(series=np.repeat(np.arange(len(series)), series.shape[1]))


def by_kalman(train: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
    model = lvm.StateSpaceModel(group="series").fit(long_table(train))
    return [own.drop(columns="series").to_numpy().reshape(new.shape) for own in model.impute(long_table(new), True)]


def by_single_steps(train: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
    """A VAE knows nothing of a step without any value, so it gets the best that it can: interpolation of its z."""
    shape = (-1, 1, *train.shape[2:]) if train.ndim > 3 else (-1, train.shape[2])
    rows, steps = train.reshape(shape), new.reshape(shape)
    model = lvm.VAE(random_state=0).fit(rows[~np.isnan(rows.reshape(len(rows), -1)[:, 0])])
    seen = ~np.isnan(steps.reshape(len(steps), -1)[:, 0])
    z = np.full((len(steps), model.n_components_), np.nan)
    z[seen] = model.transform(steps[seen])
    z = interpolated(z.reshape(*new.shape[:2], -1)).reshape(z.shape)
    return [model.inverse_transform(z).reshape(new.shape)]


def systems(*names: str) -> None:
    print("The RMSE against the signal at the missing steps of new series, and the 90% intervals' share of readings.")
    for name in names or SYSTEMS:
        train, (signal, noisy, new) = simulated(name, SERIES, 10)[2], simulated(name, NEW_SERIES, 11)
        gaps, methods = np.isnan(new), {"interpolation": lambda train, new: [interpolated(new)]}
        methods |= {"kalman": by_kalman, "vae, interpolated in z": by_single_steps}
        for dynamics in ("kalman", "gp"):
            model = lvm.SequenceVAE(dynamics=dynamics, random_state=0)
            methods[f"sequence_vae, {dynamics}"] = lambda train, new, model=model: model.fit(train).impute(new, True)
        for method, fill in methods.items():
            started = time.perf_counter()
            mean, *std = fill(train, new)
            held = f"{np.mean(np.abs(mean - noisy)[gaps] < Z_90 * std[0][gaps]):7.1%}" if std else ""
            error = np.sqrt(np.mean(np.square(mean - signal)[gaps]))
            print(f"  {name:9}{method:24}{time.perf_counter() - started:6.0f} s{error:8.4f}{held}", flush=True)


def weather(path: str) -> None:
    """Fit to the first four fifths of the year. Errors are in each column's standard deviations."""
    table, columns = pd.read_csv(path, parse_dates=["time_hour"]), ["temp", "dewp", "humid", "wind_speed", "pressure"]
    table = table.set_index(["origin", "time_hour"])[columns]
    hours = pd.date_range(*table.index.levels[1][[0, -1]], freq="h", name="time_hour")
    table = table.reindex(pd.MultiIndex.from_product([table.index.levels[0], hours]))
    table["wind_speed"] = table["wind_speed"].where(table["wind_speed"] < 200)
    hour, first = np.tile(np.arange(len(hours)), 3), 4 * len(hours) // 5
    unit, is_hidden = table[hour < first].std(), (hour >= first) & (hour % 31 < 6)
    gappy, origins = table.mask(pd.Series(is_hidden, table.index), axis=0), range(first, len(hours) - 24, 53)
    truth = pd.concat([table[(hour >= origin) & (hour < origin + 24)] for origin in origins])

    def show(name: str, mean: pd.DataFrame, actual: pd.DataFrame, limits: tuple = ()) -> None:
        errors = (((mean - actual) / unit) ** 2).mean() ** 0.5
        inside = (
            ((limits[0] <= actual) & (actual <= limits[1])).sum().sum() / actual.count().sum() if limits else np.nan
        )
        print(f"  {name:40}" + "".join(f"{e:11.3f}" for e in [*errors, errors.mean()]) + f"{inside:8.1%}", flush=True)

    print(f"  {'':40}" + "".join(f"{name:>11}" for name in [*columns, "mean"]) + "     90%")
    by_airport = gappy.groupby("origin", group_keys=False)
    show("gaps, interpolation", by_airport.apply(pd.DataFrame.interpolate)[is_hidden], table[is_hidden])
    for task, source, actual in ("gaps", gappy, table[is_hidden]), ("forecasts", table, truth):
        naive = source.groupby(["origin", hour % 24]).ffill().groupby("origin").shift(24)
        show(f"{task}, seasonal naive", naive.loc[actual.index], actual)
    keys = {"time": "time_hour", "group": "origin"}
    models = {"kalman": lvm.StateSpaceModel(**keys)}
    models |= {f"sequence_vae, {d}": lvm.SequenceVAE(dynamics=d, random_state=0, **keys) for d in ("kalman", "gp")}
    for name, model in models.items():
        started = time.perf_counter()
        model.fit(table[hour < first])
        name += f" ({time.perf_counter() - started:.0f} s)"
        mean, std = (own[is_hidden] for own in model.impute(gappy, return_std=True))
        show(f"gaps, {name}", mean, table[is_hidden], (mean - Z_90 * std, mean + Z_90 * std))
        ahead = [model.forecast(24, table[(hour < at) & (hour >= at - 1500)], interval=0.9) for at in origins]
        mean, *limits = (pd.concat(own).set_axis(truth.index) for own in zip(*ahead, strict=True))
        show(f"forecasts, {name}", mean, truth, tuple(limits))


def linear() -> None:
    """Train linear networks, and compare with the exact models that hold the same parameters."""
    generator, A = np.random.default_rng(0), 0.95 * np.array([[0.96, 0.28], [-0.28, 0.96]])
    states = [generator.normal(size=(SERIES, 2))]
    for _ in range(STEPS - 1):
        states.append(states[-1] @ A.T + generator.normal(0, 0.31, (SERIES, 2)))
    x = np.stack(states, 1) @ generator.normal(size=(2, 5)) + generator.normal(0, 0.5, (SERIES, STEPS, 5))
    x[generator.random(x.shape[:2]) < MISSING] = np.nan
    for dynamics, size, data in ("kalman", 2, x), ("gp", 1, x[..., :1]):
        model = lvm.SequenceVAE(size, dynamics=dynamics, hidden=[], random_state=0).fit(data)
        module, seen, table = model.module_.requires_grad_(False), ~np.isnan(data[..., 0]), long_table(data)
        offset, block = module.decode(torch.zeros(1, size))[0], module.likelihood.blocks[0]
        C = (module.decode(torch.eye(size)) - offset).T
        noise = (block.location_and_log_scale(offset)[1].exp() * block.standardizer.unit).square()
        if dynamics == "kalman":
            A, Q = module.prior.matrices()
            given = {"transition_matrix": A, "transition_covariance": Q, "initial_mean": 0, "initial_covariance": 1}
            given |= {"observation_matrix": np.pad(C, ((0, 0), (0, len(A) - size))), "offset": offset}
            exact = lvm.StateSpaceModel(**given, observation_covariance=noise, group="series").fit(table)
            total, z = exact.score_samples(table).sum(), exact.smooth(table)[:, :size]
        else:
            options = {
                "kernel": module.prior.written_kernels()[0],
                "noise_variance": float(noise / C**2),
                "mean": "zero",
            }
            steps, readings = np.arange(STEPS)[:, None], (data[..., 0] - float(offset)) / float(C)
            each = [lvm.GPRegressor(**options).fit(steps[own], y[own]) for y, own in zip(readings, seen, strict=True)]
            total = sum(own.log_marginal_likelihood_ for own in each) - seen.sum() * np.log(abs(float(C)))
            z = np.concatenate([own.predict(steps) for own in each])[:, None]
        module_of_sequences._VALIDATION_DRAWS = 200
        bound, (mean, std) = float(module.objective(torch.tensor(data))["objective"]), model.transform(data, True)
        error = np.sqrt(np.mean(np.square((mean - z.reshape(mean.shape)) / std)))
        print(
            f"  {dynamics:7} bound {bound:.4f}, exact {total / seen.sum():.4f}; states differ by {error:.3f} sd",
            flush=True,
        )


def cost_of(steps: int, dynamics: str) -> str:
    generator = np.random.default_rng(0)
    series = pendulum.sensors(2 * np.sin(0.3 * np.arange(steps))[None]) + generator.normal(0, 0.05, (1, steps, 8))
    series[generator.random((1, steps)) < MISSING] = np.nan
    model, line = lvm.SequenceVAE(dynamics=dynamics, max_epochs=3, random_state=0), f"  {dynamics:7}{steps:8,} steps"
    with warnings.catch_warnings(action="ignore"):
        model.fit(series[:, :200]).impute(series[:, :200])
        for name, work in {"3 epochs": model.fit, "impute": model.impute, "score": model.score}.items():
            reset_peak_memory()
            started, before = time.perf_counter(), memory_mb("VmRSS")
            work(series)
            line += f"   {name} {time.perf_counter() - started:6.2f} s, {memory_mb() - before:4.0f} MB"
    return line


def growth() -> None:
    for dynamics in ("kalman", "gp"):
        for steps in (5000, 50_000):
            print(in_fresh_process(cost_of, steps, dynamics), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_machine()
    {"systems": systems, "weather": weather, "linear": linear, "growth": growth}[sys.argv[1]](*sys.argv[2:])
