from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from tensorkiln import TrainingSet
from tests.latents.vaes import as_input, error, make_vae
from tests.training.conftest import add
from tests.vision.helpers import picture, write_video


@pytest.fixture
def export(cli):
    return lambda *flags, status=0: cli(
        "export", "set", "--to", "musubi", "--out", "out", "--json", *flags, status=status
    )


def read(name):
    with safe_open(f"out/{name}.safetensors", "pt") as file:
        [key] = file.keys()
        return key, file.get_tensor(key), file.metadata()


@pytest.mark.parametrize(
    ("name", "short", "full", "text_key", "latent_key"),
    [
        ("wan", "wan", "wan", "varlen_t5", "latents_1x8x8"),
        ("qwen-image", "qi", "qwen_image", "varlen_vl_embed", "latents_1x8x8"),
        ("z-image", "zi", "z_image", "varlen_llm_embed", "latents_1x8x8"),
        ("flux2", "f2k4b", "flux_2_klein_4b", "ctx_vec", "latents_4x4"),
    ],
)
def test_the_files_of_each_model(prepare, export, name, short, full, text_key, latent_key):
    add("a.png", "a fox")
    prepare(name=name)
    done = export().json
    assert (done["written"], done["dataset"]["image_directory"]) == (2, str(Path("out").absolute()))
    sample = TrainingSet("set")["a"]
    key, latent, about = read(f"a_0064x0064_{short}")
    assert (key, about["architecture"], about["width"]) == (f"{latent_key}_bfloat16", full, "64")
    raw = make_vae(name).encode(as_input([picture(64, 64)])[:, :, 0]) if name == "z-image" else None
    assert error(latent, raw.latent_dist.mean[0] if raw else sample["latents"].float()) < 0.02
    key, states, about = read(f"a_{short}_te")
    assert (key, about["caption1"], about["format_version"]) == (
        f"{text_key}_bfloat16",
        "a fox",
        "1.0.1",
    )
    assert states.equal(sample["prompt_embeds"][: len(states)])
    assert not sample["prompt_embeds"][len(states) :].any()


def test_a_second_export_writes_the_changes(prepare, export):
    add("a/b.png", "one"), add("a_b.png", "two", 1), add("2_c/c.png", "three", 2, (90, 60))
    frames = [np.asarray(picture(64, 64, seed)) for seed in range(5)]
    write_video("photos/2_c/clip.mp4", frames)
    prepare("--mirror", name="wan")
    assert export("--dry-run").json["written"] == 8
    assert not Path("out").exists()
    assert "the repeats of 2 samples; the copies @mirrored" in export().err
    assert read("a_b_00000-001_0064x0064_wan")[2]["frame_count"] == "1"
    assert len(list(Path("out").glob("*clip*_00000-005_0064x0064_wan.safetensors"))) == 1

    Path("photos/a_b.txt").write_text("new")
    Path("photos/a/b.png").unlink(), Path("photos/a/b.txt").unlink()
    prepare("--mirror", name="wan")
    done = export().json
    assert (done["written"], done["removed"], done["unchanged"]) == (1, 2, 5)
    assert [key for key in done["dataset"] if "directory" in key] == ["video_directory"]
    assert read("a_b_wan_te")[2]["caption1"] == "new"


def test_what_the_trainer_would_misread_is_refused(prepare, export, whole, cli):
    add("a.png", "a fox")
    prepare("--bucket-rule", "kohya", name="wan")
    assert "--bucket-rule musubi" in export(status=2).err
    prepare("--rebuild", name="wan")
    Path("out").mkdir()
    Path("out/theirs.safetensors").write_bytes(
        next((whole("wan")[1] / "vae").glob("*s")).read_bytes()
    )
    assert "theirs.safetensors" in export(status=2).err
    Path("out/theirs.safetensors").write_bytes(b"cut short")
    assert "theirs.safetensors" in export(status=2).err
    for out in ("set", "set/caches/latents"):
        assert "holds a cache" in cli("export", "set", "--to", "musubi", "--out", out, status=2).err
    prepare("--rebuild")
    assert "This set is for sd" in export(status=2).err
