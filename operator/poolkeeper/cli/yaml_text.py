"""Prints manifests in YAML that kubectl reads as they were meant."""

from collections.abc import Iterable, Mapping
from typing import Any

import yaml


class _Dumper(yaml.SafeDumper):
    """Quotes strings that kubectl would read as a number or a boolean though PyYAML doesn't, such as 1e-3 and y."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if "\n" in text:
            style = "|"
        elif len(text) > 1 and text[0].isalpha():
            style = None
        else:
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(bodies: Iterable[Mapping[str, Any]]) -> str:
    return yaml.dump_all(bodies, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
