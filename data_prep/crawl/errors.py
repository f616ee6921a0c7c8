"""Exceptions of search calls and downloads."""

from collections.abc import Sequence

from data_prep.errors import UserError


class RetryableError(Exception):
    """A request failed, and may succeed after `retry_after_seconds`. `status` is its HTTP status, if any."""

    def __init__(self, reason: str, retry_after_seconds: float = 0.0, status: int | None = None) -> None:
        super().__init__(reason)
        self.retry_after_seconds = retry_after_seconds
        self.status = status


class PermanentServiceError(Exception):
    """A search call failed, and a retry would fail too. The message names the cause and the fix."""


class PermanentDownloadError(Exception):
    """A URL will never yield a usable image. The message is the rejection reason."""


class DownloadTimeoutError(Exception):
    """A download timed out. This run does not retry it, but a later run does."""


class SlowHostError(Exception):
    """A download was not started because its host is slow, and other hosts should be tried first."""


class SourceUnavailableError(UserError):
    """A source cannot continue in this run. Completed downloads are kept, and the same call resumes."""


class QuotaExceededError(SourceUnavailableError):
    """A search service accepts no more calls until its quota is reset."""


class PageNotCachedError(SourceUnavailableError):
    """A result page is not in the journal, and search calls are not allowed in this pass."""


class IncompleteCrawlError(SourceUnavailableError):
    """A crawl has fewer images than requested because of the temporary failure `cause`."""

    def __init__(self, cause: str, file_names: Sequence[str], requested_count: int) -> None:
        super().__init__(
            f"{cause}. {len(file_names)} of {requested_count} images are kept; "
            "run the same command again to resume"
        )
        self.cause = cause
        self.file_names = file_names  # The images that were selected before the failure.
