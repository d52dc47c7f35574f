"""Loading a CSV of 1,000,000 x 50 into tensors, beside pandas.read_csv.

python scripts/benchmarks/tables.py
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table

COLUMNS = 50


def write_file(path: Path, rows: int) -> None:
    """Six decimals a cell, and 1% of the cells empty."""
    generator = np.random.default_rng(0)
    cells = {
        f"x{j}": pa.array(generator.normal(size=rows).round(6), mask=generator.random(rows) < 0.01)
        for j in range(COLUMNS)
    }
    csv.write_csv(pa.table(cells), path)


def ours(path: Path) -> float:
    """Everything before the first training step: reading, checking, splitting and scaling."""
    splits = table(Needs(val_fraction=0.1, categories=True), path=str(path))
    return sum(part.rows[:, 0].nansum().item() for part in splits.parts.values())


def pandas(path: Path) -> float:
    return pd.read_csv(path)["x0"].sum()


def added_memory(path: Path) -> float:
    harness.reset_peak_memory()
    before = harness.memory_mb("VmRSS")
    ours(path)
    return harness.memory_mb() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    harness.print_machine()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.csv")
        write_file(path, rows)
        readers = {"lvm_lightning": partial(ours, path), "pandas.read_csv": partial(pandas, path)}
        title = f"{rows:,} x {COLUMNS}, {path.stat().st_size / 1e6:,.0f} MB"
        harness.print_table(title, harness.in_turns(readers, 3), "sum of a column")
        peak, array = harness.in_fresh_process(added_memory, path), rows * COLUMNS * 8 / 1e6
    print(f"\nPeak memory beyond the imports: {peak:,.0f} MB, {peak / array:.2f} times the float64 array")


if __name__ == "__main__":
    main()
