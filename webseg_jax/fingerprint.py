"""Cache keys: digests of values, and of the source code that a function depends on.

A module's digest is that of its syntax tree without docstrings, so comments and formatting do not count.
"""

import ast
import dataclasses
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from data_prep.errors import require
from data_prep.plugins import import_plugin
from data_prep.storage import files

_SOURCE_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_WEBSEG_PACKAGES = ("webseg_jax", "data_prep")
_INSTALLATION_DIRECTORIES = {"site-packages", "dist-packages"}
_OMITTED_FIELDS = ("ctx", "kind", "type_comment", "type_ignores")  # They do not affect behaviour.


class _ModuleSummary(NamedTuple):
    digest: str
    imported_names: tuple[str, ...]  # A relative import keeps its leading dots.


def compute_fingerprint(value: Any) -> str:
    """Returns a digest of JSON values, dataclasses, functions, and objects with a `fingerprint`."""
    return files.hash_json(_to_json_value(value))


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "fingerprint"):
        return value.fingerprint
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _to_json_value(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if callable(value):
        return hash_source(value)
    require(
        isinstance(value, str | int | float | None),
        f"cannot fingerprint a {type(value).__name__}; pass a dataset, a model, a dataclass or a JSON value",
    )
    return value


def hash_source(function: Callable[..., Any]) -> str:
    """Returns a digest of the source that `function` depends on, and of its arguments if it is a partial."""
    if isinstance(function, functools.partial):
        return compute_fingerprint([function.func, function.args, function.keywords])
    return files.hash_json(function.__qualname__, sorted(get_module_digests(function).values()))


def hash_plugin_source(name: str) -> str:
    """Returns a digest of the source of a `module:attribute` name, or "" for a built-in name.

    The named module is hashed, so the attribute may be any object, such as a `functools.partial`.
    """
    if ":" not in name:
        return ""
    import_plugin("plugin", name)
    module_name, _, attribute = name.partition(":")
    digests = _collect_module_digests(module_name, inspect.getfile(sys.modules[module_name]))
    return files.hash_json(attribute, sorted(digests.values()))


def get_module_digests(function: Callable[..., Any]) -> dict[str, str]:
    """Maps the module of `function`, and each module that it imports directly or not, to its digest.

    Modules of the standard library and of other installed packages are omitted.
    """
    path = inspect.getfile(inspect.unwrap(function))
    require(
        os.path.isfile(path), f"the source of {function.__qualname__} is unavailable; define it in a .py file"
    )
    return dict(_collect_module_digests(function.__module__ or "", path))


@functools.cache
def _collect_module_digests(root_name: str, root_path: str) -> dict[str, str]:
    root_package = root_name.partition(".")[0]
    digests = {}
    pending_modules = [(root_name, root_path)]
    while pending_modules:
        name, path = pending_modules.pop()
        if name not in digests:
            digests[name] = _summarize_module(path).digest
            pending_modules += _find_imported_modules(name, path, root_package)
    return digests


def _find_imported_modules(name: str, path: str, root_package: str) -> Iterator[tuple[str, str]]:
    """Yields the name and the path of each module imported by the module `name` that counts as source."""
    parent_package = name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]
    is_webseg_module = name.partition(".")[0] in _WEBSEG_PACKAGES
    for imported_name in _summarize_module(path).imported_names:
        absolute_name = importlib.util.resolve_name(imported_name, parent_package or name)
        package, *submodules = absolute_name.split(".")
        locations: tuple[str, ...]
        if package in _WEBSEG_PACKAGES:
            # The two top-level modules hold only the version and the lazily imported public functions.
            locations = (os.path.join(_SOURCE_ROOT, package),) if submodules else ()
        elif is_webseg_module:
            continue
        else:
            locations = _locate_user_package(package, allow_installed=package == root_package)
        for location in locations:
            if module_path := _find_source_file(os.path.join(location, *submodules)):
                yield absolute_name, module_path


@functools.cache
def _find_source_file(stem: str) -> str | None:
    return next(filter(os.path.isfile, (f"{stem}.py", os.path.join(stem, "__init__.py"))), None)


def _locate_user_package(package: str, allow_installed: bool) -> tuple[str, ...]:
    """Returns the directories of a top-level package, or the path of a top-level module without `.py`."""
    if package in sys.stdlib_module_names or package == "__main__":
        return ()
    if (spec := importlib.util.find_spec(package)) is None:
        return ()
    locations = spec.submodule_search_locations or [(spec.origin or "").removesuffix(".py")]
    return tuple(
        location
        for location in locations
        if allow_installed or _INSTALLATION_DIRECTORIES.isdisjoint(location.split(os.sep))
    )


@functools.cache
def _summarize_module(path: str) -> _ModuleSummary:
    """Serializes the syntax tree and collects its imports in one pass, which is faster than `ast.dump`."""
    tokens: list[str] = []
    imported_names: list[str] = []

    def visit_node(node: Any) -> None:
        node_type = type(node)
        if node_type is ast.Name:
            tokens.append(f"${node.id}")
            return
        if node_type is ast.Expr and isinstance(node.value, ast.Constant):
            return  # A docstring.
        if node_type is ast.If and getattr(node.test, "id", None) == "TYPE_CHECKING" and not node.orelse:
            return
        if node_type is ast.Import:
            imported_names.extend(alias.name for alias in node.names)
        elif node_type is ast.ImportFrom:
            module_name = "." * node.level + (node.module or "")
            prefix = f"{module_name}." if node.module else module_name
            imported_names.extend([module_name, *(prefix + alias.name for alias in node.names)])
        tokens.append(f"({node_type.__name__}")
        for field in node._fields:
            value = getattr(node, field)
            if field in _OMITTED_FIELDS or value is None or value == []:
                continue
            tokens.append(f"{field}=")
            for item in value if type(value) is list else (value,):
                if isinstance(item, ast.AST):
                    visit_node(item)
                else:
                    tokens.append(repr(item))
        tokens.append(")")

    with open(path, "rb") as source_file:
        visit_node(ast.parse(source_file.read(), path))
    return _ModuleSummary(files.hash_bytes("\n".join(tokens).encode()), tuple(dict.fromkeys(imported_names)))
