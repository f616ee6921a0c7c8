"""Locates and reads safetensors checkpoints, and converts their PyTorch state dicts to Flax variables."""

import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from data_prep.errors import UserError, format_list
from data_prep.storage import files

StateDict = dict[str, np.ndarray]
KeyPatterns = tuple[tuple[str, str], ...]  # (regular expression for a Flax path, template for its key)

_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16, "I64": np.int64}
_PYTORCH_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_REPOSITORY_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class StateDictMismatchError(ValueError):
    """A state dict does not have the keys or the shapes of a module's variables."""


def locate_model_file(source: str, file_name: str, setting_name: str) -> epath.Path:
    """Returns the path of `file_name` in `source`, a directory or a Hugging Face repository.

    A `source` that is a file is returned itself. A repository's file is downloaded unless it is cached.
    Error messages name `setting_name` as the setting to correct.
    """
    path = files.resolve_path(source)
    if path.exists() or not _REPOSITORY_NAME.fullmatch(source):
        path = path / file_name if path.is_dir() else path
        if not path.exists():
            raise UserError(
                f"{path} does not exist; set {setting_name} to a directory that contains {file_name}, "
                "or to a Hugging Face repository"
            )
        return path

    import huggingface_hub as hub  # Deferred: local weights do not need it.

    if isinstance(cached_path := hub.try_to_load_from_cache(source, file_name), str):
        return epath.Path(cached_path)
    try:
        return epath.Path(hub.hf_hub_download(source, file_name))
    except (OSError, RuntimeError, hub.errors.HfHubHTTPError, hub.errors.EntryNotFoundError) as error:
        raise UserError(
            f"cannot download {source} from the Hugging Face hub ({type(error).__name__}); check the "
            f"connection, or pass --config.{setting_name}=DIRECTORY with its {file_name}"
        ) from error


def read_state_dict(path: epath.Path) -> StateDict:
    try:
        return {
            key: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
            for key, tensor in safetensors.deserialize(path.read_bytes())
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(f"{path} is not a valid safetensors file ({error}); download it again") from error


def convert_to_variables(
    state_dict: StateDict,
    abstract_variables: dict[str, Any],
    key_patterns: KeyPatterns,
    ignored_key_pattern: str = "",
    convert_tensor: Callable[[str, np.ndarray], np.ndarray] = lambda _, tensor: tensor,
) -> dict[str, Any]:
    """Returns float32 arrays with the structure of `abstract_variables`, {collection: {module: subtree}}.

    `key_patterns` apply to the paths within a subtree. Kernels are transposed from [O, I, ...] to
    [..., I, O].

    Raises:
        StateDictMismatchError: A variable has no tensor of its shape, or a tensor is unused and its key
            does not match `ignored_key_pattern`.
    """
    variables = {}
    expected_keys = set()
    missing_keys = []
    for path, abstract in flatten_dict(abstract_variables).items():
        key = _get_pytorch_key("/".join(path[2:]), key_patterns)
        expected_keys.add(key)
        tensor = convert_tensor(key, state_dict[key]) if key in state_dict else None
        if tensor is not None and tensor.ndim >= 2 and path[-1].endswith("kernel"):
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        if tensor is None or tensor.shape != abstract.shape:
            missing_keys.append(key)
        else:
            variables[path] = np.ascontiguousarray(tensor, np.float32)
    if missing_keys:
        raise StateDictMismatchError(f"missing or wrongly shaped tensors: {format_list(missing_keys, 2)}")
    unexpected_keys = [
        key for key in state_dict if key not in expected_keys and not re.fullmatch(ignored_key_pattern, key)
    ]
    if unexpected_keys:
        raise StateDictMismatchError(f"unexpected tensors: {format_list(unexpected_keys, 2)}")
    return unflatten_dict(variables)


def _get_pytorch_key(path: str, key_patterns: KeyPatterns) -> str:
    keys = (match.expand(key) for pattern, key in key_patterns if (match := re.fullmatch(pattern, path)))
    *modules, leaf = next(keys, path.replace("/", ".")).split(".")
    return ".".join([*modules, _PYTORCH_LEAF_NAMES.get(leaf, leaf)])
