"""Looks up a component by its name, or imports it from `module:attribute`."""

from collections.abc import Mapping
from typing import TypeVar

from data_prep.errors import require_choice
from data_prep.plugins import import_plugin

T = TypeVar("T")


def resolve_component(kind: str, name: str, table: Mapping[str, T]) -> T:
    """Returns `table[name]`, or imports a `name` of the form `module:attribute`.

    `kind`, such as "objective", names the component in error messages.
    """
    if ":" in name:
        return import_plugin(kind, name)
    require_choice(kind, name, table)
    return table[name]
