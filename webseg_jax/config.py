"""Loads ml_collections configs, overrides their keys, and converts their sections to settings."""

import ast
import dataclasses
import inspect
import os
import pathlib
import runpy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from etils import epath
from ml_collections import ConfigDict

from data_prep.crawl.settings import CrawlSettings
from data_prep.errors import UserError, format_suggestion, require
from data_prep.storage import files
from webseg_jax.config_format import CONFIG_FORMAT, migrate_config
from webseg_jax.settings import BackboneSettings, EngineSettings, InferenceSettings

T = TypeVar("T")
# Maps a config key to its values, or an axis name to the overrides of each of its named points.
SweepAxes = Mapping[str, Sequence[Any] | Mapping[str, Mapping[str, Any]]]

_PACKAGE_DIRECTORY = pathlib.Path(__file__).parent
# A wheel has the configs inside the package, and a checkout has them beside it.
BUILTIN_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)


def to_config_dict(settings: Any) -> ConfigDict:
    """Converts a settings dataclass to a config section."""
    values = dataclasses.asdict(settings)
    values.pop("seed", None)  # A config has one top-level seed for all stages.
    return ConfigDict(values)


def build_base_config(recipe: str, backbone: BackboneSettings, inference: InferenceSettings) -> ConfigDict:
    """Returns the keys that every config has."""
    return ConfigDict(
        {
            "recipe": recipe,
            "ground_truth_masks": "none",  # The --data whose masks the recipe may read: none, first or all.
            "eval_protocol": "whole",
            "seed": 0,
            "batch_size": 0,  # Overrides every stage's batch size, unless it is 0.
            "backbone": to_config_dict(backbone),
            "inference": to_config_dict(inference),
            "crawl": to_config_dict(CrawlSettings()),
            "engine": to_config_dict(EngineSettings()),
        }
    )


def parse_settings(settings_class: type[T], section: ConfigDict | Mapping[str, Any]) -> T:
    """Converts a config section to a settings dataclass. It is the inverse of `to_config_dict`."""
    try:
        return settings_class(**{key: convert_lists_to_tuples(value) for key, value in section.items()})
    except TypeError as error:
        raise UserError(
            f"a config section does not fit {settings_class.__name__} ({error}); correct it"
        ) from error


def convert_lists_to_tuples(value: Any) -> Any:
    """Converts nested lists, such as those of a JSON file, to hashable tuples."""
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list | tuple) else value


def flatten_config(config: ConfigDict) -> dict[str, Any]:
    """Maps the dotted key of each value to that value."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            values |= {f"{key}.{subkey}": item for subkey, item in flatten_config(value).items()}
        else:
            values[key] = value
    return values


def load_config(name: epath.PathLike = "fast", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns the locked config for `NAME_OR_FILE[:ARGS]`, or for a run's saved config.json.

    `overrides` maps dotted keys to values, or to their text.
    """
    name = os.fspath(name)
    if name.endswith(".json") and files.resolve_path(name).exists():
        config = _load_saved_config(files.resolve_path(name))
    else:
        config = _call_config_function(name, "get_config")
    current_values = flatten_config(config)
    for key, value in (overrides or {}).items():
        if key not in current_values:
            raise UserError(f"the config has no key {key!r}; {format_suggestion(key, current_values)}")
        config.update_from_flattened_dict({key: _convert_override(key, value, current_values[key])})
    return config.lock()


def serialize_config(config: ConfigDict) -> dict[str, Any]:
    """Returns the contents of a run's config.json."""
    return {"format": CONFIG_FORMAT} | config.to_dict()


def load_sweep(name: epath.PathLike) -> SweepAxes:
    """Returns the result of a config file's `get_sweep`."""
    return _call_config_function(os.fspath(name), "get_sweep")


def _load_saved_config(path: epath.Path) -> ConfigDict:
    """Reads a config.json. A key of `build_base_config` that the file lacks gets its default."""
    saved_config = ConfigDict(migrate_config(files.read_json(path), path))
    config = build_base_config("", BackboneSettings(), InferenceSettings())
    has_plugin_recipe = ":" in str(saved_config.get("recipe"))
    saved_values = flatten_config(saved_config)
    for key, value in saved_values.items():
        # A user's own recipe or objective may accept None.
        section_prefix, is_loss_key, _ = key.partition("loss.")
        has_plugin_objective = is_loss_key and ":" in str(
            saved_values.get(f"{section_prefix}train.objective")
        )
        is_plugin_key = has_plugin_objective or (has_plugin_recipe and key.partition(".")[0] not in config)
        require(
            is_plugin_key or not _contains_none(value),
            f"{key} is null in {path}; give it a value, or restore the file",
        )
    for key, default in config.items():
        value = saved_config.get(key, default)
        if isinstance(default, ConfigDict):
            require(isinstance(value, ConfigDict), f"{key} must be an object in {path}; restore the file")
            saved_config[key] = {**default, **value}
        else:
            saved_config[key] = _convert_override(key, value, default)
    return saved_config


def _contains_none(value: Any) -> bool:
    return any(map(_contains_none, value)) if isinstance(value, list | tuple) else value is None


def _call_config_function(spec: str, function_name: str) -> Any:
    name, _, arguments = spec.partition(":")
    builtin_paths = {path.stem: path for path in BUILTIN_CONFIG_DIRECTORY.glob("*.py")}
    path = builtin_paths.get(name, pathlib.Path(os.path.expanduser(name)))
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"there is no config {name!r}; {format_suggestion(name, sorted(builtin_paths))}")
    if not (function := runpy.run_path(str(path)).get(function_name)):
        raise UserError(f"{name} has no {function_name}(); define it there, as docs/configs.md shows")
    if not arguments:
        return function()
    require(bool(inspect.signature(function).parameters), f"{name} takes no arguments after a colon")
    return function(arguments)


def _convert_override(key: str, override: Any, current_value: Any) -> Any:
    """Converts `override` to the type of `current_value`."""
    is_sequence = isinstance(current_value, tuple | list)
    value = override
    if isinstance(override, str) and not isinstance(current_value, str):
        try:
            value = ast.literal_eval(override.capitalize() if isinstance(current_value, bool) else override)
        except (ValueError, SyntaxError):
            accepts_names = is_sequence and all(isinstance(item, str) for item in current_value)
            value = (
                tuple(map(str.strip, override.split(",")))
                if accepts_names and override[:1].isalpha()
                else None
            )
    if is_sequence and isinstance(value, tuple | list | int | float):
        return type(current_value)(value if isinstance(value, tuple | list) else [value])
    if type(current_value) in (float, bool) and type(value) is int:
        return type(current_value)(value)
    if current_value is not None and type(value) is not type(current_value):
        raise UserError(f"{key} cannot be {override!r}; give a value like {current_value!r}")
    return value
