"""A model's files, from a folder or from one commit on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.fingerprint import Digests, Stamps, stamp
from tensorkiln.core.wording import first_line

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

    @cached_property
    def files(self) -> list[str]:
        """Relative paths, at most one folder deep."""
        if self.commit is None:
            return _local_files(Path(self.name))
        from huggingface_hub import HfApi

        try:
            with _explained(self.name):
                return sorted(HfApi().list_repo_files(self.name, revision=self.commit))
        except KilnError:  # offline: what was downloaded is all there is
            if snapshot := _cached_snapshot(self.name, self.commit):
                return _local_files(snapshot)
            raise

    def path(self, file: str) -> Path:
        """Where the file is on this machine. A hub model's is downloaded if need be."""
        if self.commit is None:
            return Path(self.name, file)
        from huggingface_hub import hf_hub_download

        with _explained(self.name):
            return Path(hf_hub_download(self.name, file, revision=self.commit))

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise InputError(f"{self.name} has no {file}. Is it a whole model folder?") from None
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}. Restore the file.") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} is not a JSON object. Restore the file.")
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


def _local_files(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for pattern in ("*", "*/*") for path in folder.glob(pattern))
    visible = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return sorted(path.as_posix() for path in visible if (folder / path).is_file())


def _cached_snapshot(name: str, commit: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    encoders = (f"text_encoder{number}/config.json" for number in ("", "_2", "_3"))
    for file in ("model_index.json", "config.json", *encoders):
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
            ) from error
        reason = first_line(error)
        raise KilnError(
            f"Could not get {name} from the hub ({reason}). Check the network, or give a folder."
        ) from error
