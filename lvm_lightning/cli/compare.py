"""lvm-compare."""

import argparse
import sys
from pathlib import Path

from lvm_lightning.cli.hydra_app import command
from lvm_lightning.errors import LVMError


@command
def main() -> None:
    parser = argparse.ArgumentParser(description="Rank runs by their held-out log-likelihood, or by any metric.")
    parser.add_argument("folders", nargs="+", type=Path, help="a sweep's folder, or any folders that hold runs")
    where = "where comparison.csv, .html and .png go (the folder if there is one, else here)"
    parser.add_argument("--output", type=Path, help=where)
    parser.add_argument("--metric", metavar="NAME", help="rank by this key of metrics.json, such as test/mig")
    parser.add_argument("--minimize", action="store_true", help="lower values of that metric are better")
    arguments = parser.parse_args()
    from lvm_lightning.runs.comparison import as_text, write_comparison
    from lvm_lightning.runs.ranking import compare

    output = arguments.output or (arguments.folders[0] if len(arguments.folders) == 1 else Path())
    try:
        comparison = compare(arguments.folders, arguments.metric, arguments.minimize)
        print(as_text(comparison))
        if not comparison.rankings:
            sys.exit("Error: none of these runs can be ranked.")
        write_comparison(comparison, output)
    except LVMError as error:
        sys.exit(f"Error: {error}")
    print(f"\nWrote {output / 'comparison'}.html, .csv and .png")
