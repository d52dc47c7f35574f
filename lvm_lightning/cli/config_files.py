"""Names in a user's own config files. YAML reads 1.10 as 1.1 and 007 as 7, and the spelling cannot be had back."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lvm_lightning.cli.hydra_app import CONFIGS
from lvm_lightning.cli.names import KEYED_BY_NAMES, Key, holds_text
from lvm_lightning.errors import InputError


def require_quoted_names() -> None:
    """Refuse a name that YAML has respelled in one of the files from which the running job was composed."""
    job = HydraConfig.get()
    chosen = {"": job.job.config_name} | {group: name for group, name in job.runtime.choices.items() if name}
    folders = [source.path for source in job.runtime.config_sources if source.schema == "file"]
    for folder in (folder for folder in folders if folder != CONFIGS):
        for choice, name in chosen.items():
            group, _, package = str(choice).partition("@")
            if (path := Path(folder, group, f"{str(name).removesuffix('.yaml')}.yaml")).is_file():
                _check(path, package or group.replace("/", "."))


def _check(path: Path, package: str) -> None:
    text = path.read_text(encoding="utf-8")
    if header := re.search(r"^#\s*@package\s+(\S+)", text, re.MULTILINE):
        package = header[1].replace("_group_", package)
    key = tuple(part for part in package.split(".") if part not in ("", "_global_"))
    for node in _names(yaml.compose(text, yaml.BaseLoader), key):
        if node.style is not None or not re.fullmatch(r"[-+.\d][\w.:+-]*", node.value):
            continue
        value = OmegaConf.create(f"[{node.value}]")[0]
        as_stored = yaml.safe_dump(value).splitlines()[0]  # in a run's own config
        if isinstance(value, int | float) and node.value not in (str(value), as_stored):
            raise InputError(
                f"{path}, line {node.start_mark.line + 1}: YAML reads {node.value} as the number {value}; write it in "
                f'quotes, as "{node.value}".'
            )


def _names(node: yaml.Node | None, key: Key) -> Iterator[yaml.ScalarNode]:
    """Yield the names below a node. Missing cells and ordered levels are also matched as numbers, so they may be."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if key in KEYED_BY_NAMES:
                yield name
            if key != ("data", "ordinal"):
                yield from _names(value, (*key, str(name.value)))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _names(item, key)
    elif isinstance(node, yaml.ScalarNode) and holds_text(key) and key != ("data", "missing"):
        yield node
