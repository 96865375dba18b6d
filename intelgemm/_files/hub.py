"""A repository on the Hugging Face Hub, from which each file is fetched when it is needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from intelgemm._base import checks
from intelgemm._files import audit
from intelgemm._files.places import Folder, Place

_SERVER_DOWN = 503


@dataclass(frozen=True)
class HubOptions:
    """Those of `hf_hub_download`."""

    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False


DEFAULT_HUB_OPTIONS = HubOptions()


def _status(error: BaseException | None) -> int:
    """The HTTP status of an error. No answer at all counts as that of a server which is down."""
    response = getattr(error, "response", None)
    return int(getattr(response, "status_code", _SERVER_DOWN))


class Hub(Place):
    """All its files come from one commit: the one that the revision names when the first is fetched.

    While the Hub is away, the files that were downloaded before stand for the repository.
    """

    def __init__(self, repository: str, revision: str | None, options: HubOptions) -> None:
        try:
            import huggingface_hub.constants
            import huggingface_hub.errors
        except ImportError:
            message = f"{repository} is no file or folder, and the Hub needs {checks.extra('hub')}"
            raise FileNotFoundError(message) from None
        super().__init__()
        self._library = huggingface_hub
        self._repository = repository
        self._revision = revision or "main"
        self._options = options
        self._cache_dir = None if options.cache_dir is None else Path(options.cache_dir)
        self._is_offline = huggingface_hub.constants.HF_HUB_OFFLINE or options.local_files_only
        self._fetched: dict[str, Path | None] = {}
        self._listing: list[str] | None = None

    def __str__(self) -> str:
        return self._repository

    @property
    def is_listed_in_part(self) -> bool:
        return self._is_offline

    def _look_up(self, name: str) -> object:
        """The file's path in the cache, None if the cache knows nothing, or a mark that it does not exist."""
        try:
            return self._library.try_to_load_from_cache(
                self._repository, name, cache_dir=self._cache_dir, revision=self._revision
            )
        except ValueError:  # the Hub allows no such id or name
            return None

    def at_hand(self, name: str) -> Path | None:
        cached = self._look_up(name)
        return Path(cached) if isinstance(cached, str) else None

    def fetch(self, name: str) -> Path | None:
        if name not in self._fetched:
            self._fetched[name] = self.at_hand(name) if self._is_offline else self._download(name)
        return self._fetched[name]

    @contextmanager
    def streaming(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        if self._is_offline or self.at_hand(name):
            with super().streaming(name) as stream:
                yield stream
            return
        from http.client import HTTPException
        from urllib.request import Request, urlopen

        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        request = Request(self._library.hf_hub_url(self._repository, name, revision=self._revision))
        for header in build_hf_headers(token=self._options.token).items():
            request.add_unredirected_header(*header)  # the token must not follow a redirect to another host
        try:
            with urlopen(request, timeout=self._library.constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
                if response.length is None:
                    raise OSError(f"{self} does not give the size of {name}")
                yield response, response.length
        except HTTPException as error:
            raise OSError(f"{self} did not give {name}: {error!r}") from None

    def _download(self, name: str) -> Path | None:
        options = asdict(self._options)
        try:
            path = self._library.hf_hub_download(self._repository, name, revision=self._revision, **options)
        except Exception as error:  # the HTTP client's own errors differ between versions
            return self._after_failed_download(name, error)
        snapshot = Path(path).parents[name.count("/")]
        self._revision = snapshot.name  # which is the commit
        return Path(path)

    def _after_failed_download(self, name: str, error: Exception) -> Path | None:
        """Tells a file that does not exist from one that could not be had, for which it raises."""
        errors = self._library.errors
        if isinstance(error, errors.LocalEntryNotFoundError):  # a mirror's 404 lacks the Hub's error code
            is_absent = _status(error.__cause__) == 404
        else:
            is_absent = isinstance(error, errors.EntryNotFoundError)
        if is_absent or self._look_up(name) is self._library._CACHED_NO_EXIST:
            return None
        with suppress(OSError):
            is_listed = name in self.names(name.count("/") + 1)  # this finds out if all of the Hub is away
            if not is_listed or self._is_offline:
                return self.at_hand(name)
        raise self._refusal(error) from None

    def names(self, depth: int = 1) -> list[str]:
        if self._listing is None and not self._is_offline:
            self._ask_for_listing()
        if self._listing is not None:
            return sorted(name for name in self._listing if name.count("/") < depth)
        downloaded = self._downloaded()
        if downloaded is None:
            raise FileNotFoundError(f"{self} is no file or folder, and in offline mode it is not downloaded")
        return downloaded.names(depth)

    def _ask_for_listing(self) -> None:
        """Goes offline if the Hub does not answer and an earlier download can stand in."""
        try:
            self._listing = self._library.list_repo_files(
                self._repository, revision=self._revision, token=self._options.token
            )
        except Exception as error:
            if _status(error) in (400, 404) or self._downloaded() is None:
                raise self._refusal(error) from None
            audit.warn(self, "the Hub is away or refuses, so only files that were downloaded before are used")
            self._is_offline = True

    def _downloaded(self) -> Folder | None:
        try:
            path = self._library.snapshot_download(
                self._repository,
                revision=self._revision,
                cache_dir=self._cache_dir,
                local_files_only=True,
                ignore_patterns="*",  # so that it takes a snapshot which lacks some files
            )
        except (self._library.errors.LocalEntryNotFoundError, ValueError):
            return None
        return Folder(Path(path))

    def _refusal(self, error: Exception) -> OSError:
        errors = self._library.errors
        if isinstance(error, errors.GatedRepoError):
            return PermissionError(f"{self} is gated: accept its licence on the Hub, and run `hf auth login`")
        if isinstance(error, errors.RepositoryNotFoundError):
            reason = "it does not exist there, or it is private and needs `hf auth login`"
        else:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
        return FileNotFoundError(f"{self} is no file or folder, and the Hub did not give it: {reason}")
