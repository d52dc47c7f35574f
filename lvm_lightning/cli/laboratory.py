"""One round of a laboratory's optimization: read the experiments so far, add the next ones, and report."""

from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt

from lvm_lightning._options import Seed, checked
from lvm_lightning.bayesopt.acquisition import Acquisition
from lvm_lightning.bayesopt.journal import Journal
from lvm_lightning.bayesopt.optimizer import Optimizer
from lvm_lightning.bayesopt.report import summary_of, trial_table, write_optimization
from lvm_lightning.bayesopt.space import Real, Trial
from lvm_lightning.bayesopt.space_file import read_space
from lvm_lightning.data.files.options import read_options
from lvm_lightning.errors import InputError


@checked
def propose(
    *,
    space: str,
    experiments: str,
    objective: str,
    goal: Literal["maximize", "minimize"],
    n: NonNegativeInt,
    noisy: bool,
    acquisition: Acquisition,
    seed: Seed,
    report: str | None,
    data: dict[str, Any],
    constraints: dict[str, Any] | None = None,
) -> None:
    path, dimensions = Path(experiments).expanduser(), read_space(Path(space).expanduser())
    page = path.with_name(f"{path.stem}-report.html") if report is None else Path(report).expanduser()
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"report={report} must end in .html.")
    optimizer = Optimizer(
        dimensions,
        maximize=goal == "maximize",
        noisy=noisy,
        acquisition=acquisition,
        seed=seed,
        constraints=constraints,
    )
    journal = Journal(path, optimizer._space, objective, read_options(**data), optimizer._constraints)
    optimizer.trials = journal.read()
    for name, dimension in dimensions.items():
        if isinstance(dimension, Real):
            trials = zip(journal.rows, optimizer.trials, strict=True)
            if rows := [row for row, trial in trials if not dimension.low <= trial.params[name] <= dimension.high]:
                print(f"{name} is outside its range in {len(rows)} of the rows, first in row {rows[0]}; they are used.")
    if n:
        proposed = [Trial(params) for params in optimizer.ask(n)]
        journal.append(proposed)
        optimizer.trials = journal.read()
        table = trial_table(proposed, journal.rows[-len(proposed) :], objective).iloc[:, :-1]
        measured, listing = " and ".join([objective, *optimizer._constraints]), table.to_string(index=False)
        print(f"Added to {path}; fill in {measured}, or write failed:\n{listing}")
    elif not optimizer.trials:
        raise InputError(f"{path} holds no experiments to report on; check the path, or propose some with n=5.")
    summary = summary_of(optimizer, journal.rows, objective)
    write_optimization(page, optimizer, journal.rows, objective, summary)
    print(*summary, f"report: {page}", sep="\n")
