"""The model of docs/adding-a-model.md, run from that page so that the tests hold it to the contract."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "adding-a-model.md").read_text("utf-8")
MODULE, CONFIG, IMPORT, ROW = re.findall(r"^```\w+ \S+\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
exec(MODULE)
