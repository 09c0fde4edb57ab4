"""A model's files, from a folder or from one commit on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.paths import require_target
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.core.fingerprint import Digests, Stamps, stamp
from tensorkiln.core.wording import first_line, suggestion

T = TypeVar("T")

TEMPLATES_FOLDER = "additional_chat_templates"
PIPELINE_INDEX = "model_index.json"
# A model has at least one of these.
_CONFIGS = (
    *(PIPELINE_INDEX, "config.json", "vae/config.json"),
    *(f"text_encoder{number}/config.json" for number in ("", "_2", "_3", "_4")),
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class ModelSource:
    """`asdict` of it is plain JSON, for a plan to hand to its workers."""

    name: str
    """An absolute folder, or a hub name."""
    revision: str | None = None
    commit: str | None = None
    """None for a folder."""

    @property
    def files(self) -> list[str]:
        """Relative paths. Of a hub model that was never listed, offline, only those downloaded."""
        return self._listing[0]

    def is_unknown(self, file: str) -> bool:
        """Whether the model may have this file, although `files` lacks it."""
        if self._listing[1] or file in self.files:
            return False
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, file, revision=self.commit) is None

    @cached_property
    def _listing(self) -> tuple[list[str], bool]:
        """The files, and whether they are all."""
        if self.commit is None:
            return _local_files(Path(self.name)), True
        from huggingface_hub import get_cached_repo_tree, snapshot_download
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with suppress(CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(self.name, revision=self.commit)
            return sorted(file.path for file in tree), True
        try:
            with _explained(self.name):
                files = sorted(self._hub_files())
        except KilnError:
            if snapshot := _cached_snapshot(self.name, self.commit):
                return _local_files(snapshot), False
            raise
        # Fetched this way, one small file leaves the listing in the hub's cache for runs offline.
        first = [file for file in _CONFIGS if file in files][:1]
        with suppress(KilnError, OSError), _explained(self.name):
            snapshot_download(self.name, revision=self.commit, allow_patterns=first)
        return files, True

    def _hub_files(self) -> list[str]:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import HfHubHTTPError

        try:
            return HfApi().list_repo_files(self.name, revision=self.commit)
        except HfHubHTTPError:
            # A mirror may list only its branches, which will do while the branch has not moved.
            branch = HfApi().model_info(self.name, revision=self.revision)
            if branch.sha != self.commit or not branch.siblings:
                raise
            return [file.rfilename for file in branch.siblings]

    def path(self, file: str) -> Path:
        """Where the file is on this machine. A hub model's is downloaded if need be."""
        if self.commit is None:
            path = Path(self.name, file)
            require_target(path)
            return path
        from huggingface_hub import hf_hub_download

        with _explained(self.name):
            return Path(hf_hub_download(self.name, file, revision=self.commit))

    def text(self, file: str) -> str:
        return self._parsed(file, str, bytes.decode, "UTF-8 text")

    def json(self, file: str) -> dict[str, Any]:
        return self._parsed(file, dict, json.loads, "a JSON object")

    def json_list(self, file: str) -> list[Any]:
        return self._parsed(file, list, json.loads, "a JSON list")

    def _parsed(self, file: str, kind: type[T], parse: Callable[[bytes], Any], what: str) -> T:
        path = self.path(file)
        try:
            require_text(path)
            content = parse(path.read_bytes())
        except FileNotFoundError:
            raise InputError(f"{self.name} has no {file}. Is it a whole model folder?") from None
        except InputError:
            raise
        except ValueError as error:
            valid = "valid JSON" if "JSON" in what else what
            raise InputError(f"{path} is not {valid}: {error}. Restore the file.") from error
        if not isinstance(content, kind):
            raise InputError(f"{path} is not {what}. Restore the file.")
        return content

    def sha256(self, file: str, digests: Digests) -> str:
        """The hub knows that of a large file, so planning downloads no weights."""
        if self.commit is not None:
            from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

            if not isinstance(try_to_load_from_cache(self.name, file, revision=self.commit), str):
                with _explained(self.name):
                    url = hf_hub_url(self.name, file, revision=self.commit)
                    etag = get_hf_file_metadata(url).etag
                if etag and _SHA256.fullmatch(etag):
                    return etag
        path = self.path(file)
        if not path.is_file():
            raise InputError(f"{path} is missing. Finish copying the model, and run again.")
        return digests.of(path, sha256=True)


def find_model(
    name: str, revision: str | None = None, pinned: Mapping[str, Any] | None = None
) -> ModelSource:
    """`pinned` is an earlier result: the same name and revision keep their commit."""
    if Path(name).is_dir():
        if revision:
            raise InputError(f"{name} is a folder, and only a hub model has a revision. Drop it.")
        return ModelSource(os.path.abspath(name))
    if Path(name).exists() or not _HUB_NAME.fullmatch(name):
        raise InputError(f"The model {name} is neither a folder nor a hub name. Check the path.")
    if pinned and (pinned["name"], pinned["revision"]) == (name, revision):
        return ModelSource(**pinned)
    if revision and _COMMIT.fullmatch(revision):
        return ModelSource(name, revision, revision)
    from huggingface_hub import HfApi

    # This also notes the commit in the hub's cache, and finds it there when offline.
    with _explained(name):
        return ModelSource(
            name, revision, HfApi().resolve_revision(name, revision=revision).resolved
        )


def model_stamps(name: str) -> Stamps:
    """The stamps of a model folder's files. A hub model has none: its commit never changes."""
    folder = Path(name)
    return {file: stamp(folder / file) for file in _local_files(folder)} if folder.is_dir() else {}


def require_text(path: Path) -> None:
    """Refuse what stands in for a config or a vocabulary after a failed download."""
    with path.open("rb") as file:
        content = describe(file.read(HEAD_BYTES))
    if content and (content.name != "empty" or path.suffix == ".json"):
        remedy = content.remedy or "Copy or download it again."
        raise InputError(f"{path} is {content.name}, not what its name says. {remedy}")


def _local_files(folder: Path) -> list[str]:
    """A link that leads nowhere counts: the model has that file, and it cannot be read."""
    patterns = ("*", "*/*", f"*/{TEMPLATES_FOLDER}/*")
    paths = (path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern))
    visible = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return sorted(path.as_posix() for path in visible if not (folder / path).is_dir())


def _cached_snapshot(name: str, commit: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in _CONFIGS:
        if isinstance(path := try_to_load_from_cache(name, file, revision=commit), str):
            return Path(path).parents[file.count("/")]
    return None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        code = refusal.response.status_code if isinstance(refusal, HfHubHTTPError) else None
        if code in (401, 403, 404):
            raise InputError(
                f"The model {name} is no folder here, and the hub does not give it (HTTP {code}). "
                "Check the name and revision; for a gated or private model, run `hf auth login`."
                + suggestion(name, map(str, Path(name).parent.glob("*/")))
            ) from error
        reason = first_line(error)
        raise KilnError(
            f"Could not get {name} from the hub ({reason}). Check the network, or give a folder."
        ) from error
