"""A set as musubi-tuner's cache folder: two safetensors files for each sample."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from tensorkiln.core.errors import InputError
from tensorkiln.core.files import atomic
from tensorkiln.core.files.locks import holding
from tensorkiln.core.files.paths import require_writable
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.progress import log, tracked
from tensorkiln.core.wording import counted, some
from tensorkiln.store.format.folder import Folder
from tensorkiln.training.format import FORMAT, LATENTS, Sample
from tensorkiln.training.read.training_set import TrainingSet

_OURS = "tensorkiln_export"  # the metadata entry that says what a file was made from
_LONGEST_STEM_BYTES = 180
_KLEIN_9B_WIDTH = 3 * 4096


class MusubiModel(NamedTuple):
    short: str
    full: str
    text_key: str


_ARCHITECTURES = {
    "wan": MusubiModel("wan", "wan", "varlen_t5"),
    "qwen-image": MusubiModel("qi", "qwen_image", "varlen_vl_embed"),
    "z-image": MusubiModel("zi", "z_image", "varlen_llm_embed"),
    "flux2-klein": MusubiModel("f2k4b", "flux_2_klein_4b", "ctx_vec"),
}
_KLEIN_9B = MusubiModel("f2k9b", "flux_2_klein_9b", "ctx_vec")


class CacheFile(NamedTuple):
    name: str
    metadata: dict[str, str]
    tensors: Callable[[], dict[str, torch.Tensor]]


def export_musubi(samples: TrainingSet, out: Path, *, dry_run: bool) -> dict[str, Any]:
    """Each file says what it was made from, so only those that differ are written."""
    architecture = _architecture(samples)
    # A folder is read as either pictures or clips, and a picture is a clip of one frame.
    is_wan = samples._setup["family"] == "wan"
    as_clips = is_wan and any(samples.info(id)["kind"] == "video" for id in samples)
    files = {file.name: file for file in _files(samples, architecture, as_clips=as_clips)}
    require_writable(out)
    if Folder(out).current():
        raise InputError(f"{out} holds a cache or a training set. Choose another folder.")
    with nullcontext() if dry_run else holding(out / ".kiln" / "lock"):
        present = {path.name: _made_from(path) for path in sorted(out.glob("*.safetensors"))}
        if foreign := [name for name, origin in present.items() if not _ours(name, origin, files)]:
            raise InputError(
                f"{out} has files that the trainer would read and that no export wrote: "
                f"{some(foreign)}. Remove them, or choose another folder."
            )
        stale = [name for name in present if name not in files]
        new = [file for file in files.values() if present.get(file.name) != file.metadata[_OURS]]
        if not dry_run:
            atomic.remove_temporaries(out / ".kiln")
            # First, so that a stopped export leaves a sample incomplete, and never half new.
            for name in [*stale, *(file.name for file in new)]:
                (out / name).unlink(missing_ok=True)
            for file in tracked("Exporting", new, len(new)):
                with atomic.replacing(out / file.name, out / ".kiln") as temporary:
                    temporary.write_bytes(save(file.tensors(), file.metadata))
    recipe: Any = samples._catalogue.spec.identity[LATENTS]
    sides = [int(side) for side in recipe["resolution"].split("x")]
    dataset = {"resolution": (2 * sides)[:2], "enable_bucket": True}
    dataset["bucket_no_upscale"] = not recipe["buckets"]["upscale"]
    # This key tells the trainer how to read the names. It takes no picture from that folder.
    dataset["video_directory" if as_clips else "image_directory"] = str(out.absolute())
    return {
        "version": samples.version,
        "architecture": architecture.full,
        "samples": len(samples),
        "written": len(new),
        "removed": len(stale),
        "unchanged": len(files) - len(new),
        "dataset": dataset,
        "dry_run": dry_run,
    }


def _architecture(samples: TrainingSet) -> MusubiModel:
    family, recipe = samples._setup["family"], samples._catalogue.spec.identity[LATENTS]
    if family not in _ARCHITECTURES:
        raise InputError(
            f"This set is for {family}, and musubi-tuner's cache is written for "
            f"{', '.join(_ARCHITECTURES)}. Train from it with TrainingSet."
        )
    buckets = cast("Any", recipe)["buckets"]
    if (buckets["rule"], buckets["step"]) != ("musubi", 16):
        raise InputError(
            "musubi-tuner works each bucket out again, by its own rule with a step of 16, and this "
            "set has others. Prepare one with --bucket-rule musubi --bucket-step 16."
        )
    wide = family == "flux2-klein" and samples._caches[family].get("").shape[-1] == _KLEIN_9B_WIDTH
    return _KLEIN_9B if wide else _ARCHITECTURES[family]


def _files(
    samples: TrainingSet, architecture: MusubiModel, *, as_clips: bool
) -> Iterator[CacheFile]:
    family, identity = samples._setup["family"], samples._catalogue.spec.identity
    latents, texts = samples._caches[LATENTS], samples._caches[family]
    common = {"architecture": architecture.full, "format_version": "1.0.1"}
    unused = Counter[str]()
    for row in samples._catalogue.rows():
        sample, stem = Sample.of(row), _stem(row.id)
        info, caption = latents.info(sample.picture), texts.info(sample.captions[0])
        (width, height), frames = info["source_size"], info.get("frames_taken", 1)
        unused.update({"further captions": len(sample.captions) > 1, "repeats": sample.repeats > 1})
        unused["tokens past its length"] += family == "qwen-image" and "truncated" in caption
        own = {"width": str(width), "height": str(height)}
        own |= {"frame_count": str(frames)} if as_clips else {}
        own[_OURS] = _origin(identity[LATENTS], latents._find(sample.picture)[0].key)
        clip = f"_00000-{frames:03d}" if as_clips else ""
        name = f"{stem}{clip}_{width:04d}x{height:04d}_{architecture.short}.safetensors"
        yield CacheFile(name, common | own, partial(_latent, samples, sample.picture))
        own = {"caption1": caption["source"], _OURS: _origin(identity[family], caption["source"])}
        text = partial(_text, samples, architecture.text_key, sample.captions[0])
        yield CacheFile(f"{stem}_{architecture.short}_te.safetensors", common | own, text)
    lost = [f"the {what} of {counted(count, 'samples')}" for what, count in (+unused).items()]
    lost += [f"the copies {one}" for one in samples._setup["copies"][1:]]
    lost += ["the features"] * ("features" in samples._caches)
    if lost:
        log.warning("The export leaves out %s.", "; ".join(lost))


def _latent(samples: TrainingSet, id: str) -> dict[str, torch.Tensor]:
    latent, family = samples._caches[LATENTS].get(id), samples._setup["family"]
    sizes = list(latent.shape[1:])
    if family == "z-image":  # its trainer normalises them itself
        vae = samples._setup["vae"]
        latent = (latent.float() / vae["scaling_factor"] + vae["shift_factor"]).to(latent.dtype)
        sizes.insert(0, 1)
    return {f"latents_{'x'.join(map(str, sizes))}_{_dtype(latent)}": latent}


def _text(samples: TrainingSet, key: str, id: str) -> dict[str, torch.Tensor]:
    states = samples._caches[samples._setup["family"]].get(id)
    return {f"{key}_{_dtype(states)}": states}


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _origin(identity: object, content: str) -> str:
    return f"{FORMAT}:{digest_json([identity, content])}"


def _ours(name: str, origin: str | None, files: Container[str]) -> bool:
    return bool(origin) or (origin is not None and name in files)


def _made_from(path: Path) -> str | None:
    """Empty for a damaged file, and None for another program's."""
    try:
        with safe_open(path, "numpy") as file:
            origin: str | None = (file.metadata() or {}).get(_OURS)
            return origin
    except SafetensorError:
        return ""


def _stem(id: str) -> str:
    """The folder is flat, so an id that is no plain name gets a digest to keep it apart."""
    plain = re.sub(r"^\.|[^\w .-]", "_", id).encode()[:_LONGEST_STEM_BYTES].decode(errors="ignore")
    return id if plain == id else f"{plain}-{digest_json(id)[:12]}"
