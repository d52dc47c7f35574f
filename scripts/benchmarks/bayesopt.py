"""Regret and time beside Optuna's GPSampler: `python scripts/benchmarks/bayesopt.py`."""

import argparse
import time
import warnings
from collections.abc import Callable

import numpy as np
import optuna
from harness import print_machine

from lvm_lightning.bayesopt import minimize

Function = Callable[[np.ndarray], float]
Box = list[tuple[float, float]]

FIRST_SEED = 1000  # the optimizer was tuned on Hartmann-6 alone, with seeds below this

HEIGHTS = np.array([1, 1.2, 3, 3.2])
RATES = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)
WELLS = np.array(
    [[4] * 4, [1] * 4, [8] * 4, [6] * 4, [3, 7] * 2, [2, 9] * 2, [5, 3] * 2, [8, 1] * 2, [6, 2] * 2, [7, 3.6] * 2]
)
WELL_WIDTHS = 0.1 * np.array([1, 2, 2, 4, 4, 6, 3, 7, 5, 5])


def branin(x: np.ndarray) -> float:
    valley = x[1] - 5.1 / (4 * np.pi**2) * x[0] ** 2 + 5 / np.pi * x[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10


def hartmann(x: np.ndarray) -> float:
    return -HEIGHTS @ np.exp(-(RATES * (x - CENTRES) ** 2).sum(1))


def styblinski_tang(x: np.ndarray) -> float:
    return (x**4 - 16 * x**2 + 5 * x).sum() / 2


def shekel(x: np.ndarray) -> float:
    return -(1 / (((x - WELLS) ** 2).sum(1) + WELL_WIDTHS)).sum()


PROBLEMS = {  # function, box, calls, minimum
    "Branin": (branin, [(-5.0, 10.0), (0.0, 15.0)], 30, 0.39788735772973816),
    "Hartmann-6": (hartmann, [(0.0, 1.0)] * 6, 60, -3.322368011415515),
    "Styblinski-Tang-3": (styblinski_tang, [(-5.0, 5.0)] * 3, 50, -3 * 39.16616570377142),
    "Shekel-10": (shekel, [(0.0, 10.0)] * 4, 50, -10.536443153483528),
    "Hartmann-6-longer": (hartmann, [(0.0, 1.0)] * 6, 100, -3.322368011415515),
}


def ours(function: Function, box: Box, calls: int, seed: int) -> float:
    space = {f"x{j}": limits for j, limits in enumerate(box)}
    return minimize(lambda **x: function(np.array(list(x.values()))), space, calls, seed=seed).best.value


def gp_sampler(function: Function, box: Box, calls: int, seed: int) -> float:
    def objective(trial: optuna.Trial) -> float:
        return function(np.array([trial.suggest_float(f"x{j}", *limits) for j, limits in enumerate(box)]))

    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed))
    study.optimize(objective, calls)
    return study.best_value


def main() -> None:
    contenders = {"lvm_lightning": ours, "GPSampler": gp_sampler}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--only", choices=contenders)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    print_machine()
    for title in options.problems:
        function, box, calls, minimum = PROBLEMS[title]
        print(f"\n{title}, {calls} calls: median seconds, mean log10 regret with its standard error, and quartiles")
        for name in [options.only] if options.only else contenders:
            regrets, seconds = [], []
            for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
                started = time.process_time()
                regrets.append(contenders[name](function, box, calls, seed) - minimum)
                seconds.append(time.process_time() - started)
            logs = np.log10(np.clip(regrets, 1e-12, None))
            mean = f"{logs.mean():8.2f} ({logs.std(ddof=1) / len(logs) ** 0.5:.2f})"
            quartiles = "".join(f"{value:11.2e}" for value in np.quantile(regrets, [0.25, 0.5, 0.75]))
            print(f"  {name:16}{np.median(seconds):7.2f}{mean}{quartiles}", flush=True)


if __name__ == "__main__":
    main()
