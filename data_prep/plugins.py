"""Import of a user's own code from a `module:function` reference."""

import importlib
import sys
from typing import Any

from data_prep.errors import UserError


def import_plugin(kind: str, reference: str) -> Any:
    """Returns the object that `reference` names. `kind`, such as "backbone", appears in the error message."""
    module_name, _, attribute_name = reference.partition(":")
    if "" not in sys.path:
        sys.path.append("")  # An installed command does not search the current directory by default.
    try:
        return getattr(importlib.import_module(module_name), attribute_name)
    except (ImportError, AttributeError) as error:
        raise UserError(f"cannot import the {kind} {reference} ({error}); put it on PYTHONPATH") from error
