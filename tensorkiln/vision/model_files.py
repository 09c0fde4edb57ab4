"""The configs and weights of a VAE or an image encoder, and whether they are still as planned."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.records import Json
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import ModelSource, model_stamps
from tensorkiln.store.format.rows import Setup
from tensorkiln.weights.files import (
    UNQUANTISED,
    find_weights,
    is_quantised,
    name_unused_files,
    require_no_adapter,
    require_plain_weights,
)

# Saving a model again rewrites these, and none of them reaches a tensor.
_INCIDENTAL = ("_name_or_path", "_diffusers_version", "transformers_version", "use_cache")


def plan_model(source: ModelSource, configs: Sequence[str], stem: str, digests: Digests) -> Json:
    """The part of a setup that is the model. Its own config comes first, beside its weights."""
    stamps = digest_json(model_stamps(source.name))
    folder, config = configs[0].removesuffix("config.json"), source.json(configs[0])
    require_no_adapter(source, folder)
    if is_quantised(config):
        raise InputError(f"{source.name}/{configs[0]} has a quantization_config. {UNQUANTISED}")
    weights, index = find_weights(source, folder, config, stem)
    if source.commit is None:  # planning downloads no weights, so a hub model's wait for loading
        require_plain_weights([source.path(file) for file in weights], config)
        name_unused_files(source, folder, weights)
    files = {"configs": list(configs), "weights": weights, "index": index}
    fingerprint = _fingerprint(source, files, digests)
    return {"model": asdict(source), "files": files, "fingerprint": fingerprint, "stamps": stamps}


def config_folder(setup: Setup) -> Path:
    """With the configs in it, which are downloaded if need be."""
    first, *_ = map(ModelSource(**setup["model"]).path, setup["files"]["configs"])
    return first.parent


@contextmanager
def planned_weights(setup: Setup) -> Iterator[list[Path]]:
    """What the block loads from these files is what was planned."""
    source, files = ModelSource(**setup["model"]), setup["files"]
    try:
        if files["index"]:
            source.path(files["index"])
        paths = list(map(source.path, files["weights"]))
        require_plain_weights(paths, {})
        yield paths
    except InputError:
        _require_planned(source, setup)  # a file that is being overwritten only looks damaged
        raise
    _require_planned(source, setup)


def _require_planned(source: ModelSource, setup: Setup) -> None:
    if digest_json(model_stamps(source.name)) == setup["stamps"]:
        return
    try:
        now = _fingerprint(source, setup["files"], Digests())
    except (KilnError, FileNotFoundError):
        now = {}
    if now != setup["fingerprint"]:
        raise KilnError(f"{source.name} changed after this run was planned. Run again.")


def _fingerprint(source: ModelSource, files: Json, digests: Digests) -> dict[str, str]:
    configs = [
        {key: value for key, value in source.json(file).items() if key not in _INCIDENTAL}
        for file in files["configs"]
    ]
    weights = [source.sha256(file, digests) for file in files["weights"]]
    return {"config": digest_json(configs), "weights": digest_json(weights)}
