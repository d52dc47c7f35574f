"""Writes docs/options.md from the models' docstrings, which are the one place where an option is described."""

import inspect
from pathlib import Path

from lvm_lightning import models
from lvm_lightning._docstrings import entries

ROOT = Path(__file__).parents[1]
INTRODUCTION = """# Options

Each option is `model.<name>=` on the command line, where None is written `null`, and `<name>=` on the module and on its
estimator. Estimators call `latent_dim` `n_components`. `help(FactorAnalysis)` and the like also list the fitted
attributes, with an example. `python scripts/options_page.py` writes this page from those docstrings.
"""


def page() -> str:
    lines = [INTRODUCTION]
    classes = (getattr(models, name) for name in models.__all__)
    for module in sorted((module for module in classes if hasattr(module, "name")), key=lambda module: module.name):
        lines += [f"## {module.name}", "", "| option | values | default | |", "|---|---|---|---|"]
        described = entries("Parameters", module)
        for name, argument in inspect.signature(module).parameters.items():
            kind, meaning = described[name][0][3:].replace("{", "").replace("}", ""), described[name][1]
            lines.append(f"| `{name}` | {kind} | `{argument.default!r}` | {' '.join(meaning.split())} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    (ROOT / "docs" / "options.md").write_text(page(), "utf-8")
