"""A self-contained HTML page, in which users' text stays text."""

import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from lvm_lightning.core.reports.section import Rounded, as_data_url
from lvm_lightning.data.files.disk import atomic_write


def write_page(path: Path, template: str, **contents: Any) -> None:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("lvm_lightning.core.reports"), autoescape=True)
    pages.filters |= {"cell": cell, "data_url": as_data_url}
    page = pages.get_template(f"{template}.html.jinja").render(version=version("lvm-lightning"), **contents)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))


def cell(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if isinstance(value, int):
        return f"{value:,}"
    if math.isnan(value):
        return ""
    if isinstance(value, Rounded):
        return f"{value:z,.{value.digits}f}"
    return f"{value:,.3f}" if value == 0 or 1e-3 <= abs(value) < 1e12 else f"{value:.2e}"
