"""Downloads a model that is named as `hf://OWNER/NAME[@REVISION]` from the Hugging Face hub."""

import re
from collections.abc import Sequence

from etils import epath

from data_prep.errors import UserError

PREFIX = "hf://"
_URL_PATTERN = re.compile(rf"{PREFIX}(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>\w[\w./-]*?))?/?")


def download_repository(url: str, file_names: Sequence[str]) -> epath.Path:
    """Returns a directory in the hub's cache with those of `file_names` that the repository `url` has.

    All files are from one commit. Without a connection, it is the last one that was downloaded.
    """
    from huggingface_hub import errors, snapshot_download  # Deferred: a local model does not need them.

    match = _URL_PATTERN.fullmatch(url)
    if match is None:
        raise UserError(f"{url} names no repository; write hf://OWNER/NAME or hf://OWNER/NAME@REVISION")
    try:
        return epath.Path(
            snapshot_download(
                match["repository"], revision=match["revision"], allow_patterns=list(file_names)
            )
        )
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{url} does not exist on the Hugging Face hub, or is private or gated; check the name, or run "
            "`hf auth login` with an account that has access"
        ) from error
    except Exception as error:  # The transport's exceptions depend on the version of huggingface_hub.
        raise UserError(
            f"cannot download {url} from the Hugging Face hub ({type(error).__name__}); check the connection "
            "and the free disk space, then try again"
        ) from error
