"""How often the VAE's 90% intervals hold hidden cells, when it is fitted to 25 to 40 rows of a real table.

python scripts/benchmarks/vae_small_tables.py [--draw 11] [--tables 10] [--repeats 3]

The tables are those of real_tables.py, with all their columns. A tenth of the numbers are hidden, in the fitted rows
and in up to 200 others. The draws 0 to 9 were for working out the defaults.
"""

import argparse
import logging
import warnings
from itertools import islice

import harness
import numpy as np
import pandas as pd
from real_tables import numbers_of, tables
from scipy.stats import norm

from lvm_lightning import VAE

NEW_ROWS = 200


def figures_on(table: pd.DataFrame, seed: int, **options: bool) -> dict[str, float]:
    random = np.random.default_rng(seed)
    rows = int(random.integers(25, 41))
    table = table.sample(frac=1, random_state=seed)[: rows + NEW_ROWS].reset_index(drop=True)
    truth, gappy = numbers_of(table), table.copy()
    hidden = truth.notna() & (random.random(truth.shape) < 0.1)
    gappy[truth.columns] = truth.mask(hidden)
    model = VAE(random_state=seed, **options).fit(gappy[:rows])
    columns = model.module_.schema.columns
    for column in columns:  # a level that the few rows lack would be refused
        if column.categories:
            gappy[column.name] = gappy[column.name].where(gappy[column.name].isin(column.categories))
    scored = [column.name for column in columns if column.name in truth and not column.categories]
    truth, hidden = truth[scored], hidden[scored].to_numpy()
    filled, std = (part[scored].astype(float) for part in model.impute(gappy, return_std=True))
    errors, of_means = (
        np.sqrt(np.mean(((guess - truth) / truth.std()).to_numpy()[hidden] ** 2))
        for guess in (filled, gappy[scored][:rows].mean())
    )
    is_inside = ((filled - truth).abs() <= norm.ppf(0.95) * std).to_numpy()[hidden]
    return {"inside, %": 100 * is_inside.mean(), "error over the mean's": errors / of_means}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draw", type=int, default=11)
    parser.add_argument("--tables", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--known-parameters", action="store_true", help="set parameter_uncertainty=False")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    harness.print_machine()
    options, results = {"parameter_uncertainty": not arguments.known_parameters}, {}
    for number, (name, table) in enumerate(islice(tables(arguments.draw), arguments.tables)):
        seeds = range(number * arguments.repeats, (number + 1) * arguments.repeats)
        results[name] = pd.DataFrame([figures_on(table, seed, **options) for seed in seeds]).mean()
    by_table = pd.DataFrame(results).T
    print(pd.concat([by_table, by_table.mean().to_frame("mean").T]).round(2).to_string())


if __name__ == "__main__":
    main()
