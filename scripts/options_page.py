"""Writes docs/options.md from the models' docstrings, which are the one place where an option is described."""

import inspect
from pathlib import Path

from lvm_lightning import models
from lvm_lightning._docstrings import entries

ROOT = Path(__file__).parents[1]
FEWEST_SHARED = 3
INTRODUCTION = """# Options

Each option is `model.<name>=` on the command line, where None is written `null`, and `<name>=` on the module and on its
estimator. Estimators call `latent_dim` `n_components`. `help(FactorAnalysis)` and the like also list the fitted
attributes, with an example. `python scripts/options_page.py` writes this page from those docstrings.
"""


def rows_of(module: type) -> dict[str, str]:
    """Return each option's line of a table."""
    rows, described = {}, entries("Parameters", module)
    for name, argument in inspect.signature(module).parameters.items():
        kind, meaning = described[name][0][3:].replace("{", "").replace("}", ""), described[name][1]
        rows[name] = f"| `{name}` | {kind} | `{argument.default!r}` | {' '.join(meaning.split())} |"
    return rows


def page() -> str:
    """Where a model has several options just as a larger one does, it points to that one's table."""
    classes = (getattr(models, name) for name in models.__all__)
    tables = {module.name: rows_of(module) for module in classes if hasattr(module, "name")}
    shown: dict[str, dict[str, str]] = {}
    sections = {}
    for model in sorted(tables, key=lambda model: (model.startswith("amortized"), -len(tables[model]), model)):
        own, pointers = tables[model], []
        for other, theirs in shown.items():
            if len(shared := [name for name, row in own.items() if theirs.get(name) == row]) >= FEWEST_SHARED:
                own = {name: row for name, row in own.items() if name not in shared}
                pointers.append(f"As for [{other}](#{other}): {', '.join(f'`{name}`' for name in shared)}.\n")
        table = ["| option | values | default | |", "|---|---|---|---|", *own.values(), ""] if own else []
        shown[model], sections[model] = own, "\n".join([f"## {model}\n", *table, *pointers])
    return "\n".join([INTRODUCTION, *(sections[model] for model in sorted(sections))])


if __name__ == "__main__":
    (ROOT / "docs" / "options.md").write_text(page(), "utf-8")
