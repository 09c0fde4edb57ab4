import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

from tensorkiln import Cache
from tests.latents.vaes import as_input, make_vae, save_pipeline
from tests.vision.helpers import picture


@pytest.fixture
def photos(project):
    (folder := project.root / "photos").mkdir()
    picture(64, 64).save(folder / "a.png")
    picture(300, 64, 1).save(folder / "b.png")
    return folder


def configure(project, family, **sections):
    entry = {"model": str(save_pipeline(project.root / "model", family)), "media": "photos"}
    entry |= {"out": "cache", "resolution": 64, "shard_size": 1, "compute_dtype": "float32"}
    project.configure(latents={"pics": entry}, **sections)


@pytest.mark.usefixtures("built")
@pytest.mark.parametrize("family", ["flux2", "wan"])
def test_the_sensor_follows_the_folder_and_the_ui_shows_the_result(project, photos, family):
    configure(project, family)
    assert project.settle("pics") == [("pics_plan", True), ("pics_publish", True)]
    assert project.check("pics", "cache", "agrees_with_plain_pass").passed
    chart = [record.data for record in project.metadata("pics", "media_table")["buckets"].records]
    assert [(one["bucket"], one["pictures"]) for one in chart] == [("64 x 64", 1), ("128 x 32", 1)]

    png = base64.b64decode(
        project.metadata("pics", "cache")["decoded"].partition("base64,")[2][:-1]
    )
    sheet = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), int)
    pixels = as_input([picture(64, 64)])
    with torch.no_grad():
        decoded = make_vae(family)(pixels if family == "wan" else pixels[:, :, 0]).sample
    decoded = ((decoded.view(3, 64, 64).permute(1, 2, 0) + 1) * 127.5).round().clamp(0, 255)
    for left, expected in ((6, picture(64, 64)), (156, Image.fromarray(decoded.byte().numpy()))):
        assert np.abs(sheet[6:150, left : left + 144] - expected.resize((144, 144))).mean() < 0.5


def test_two_ranks_build_it(project, photos):
    configure(project, "flux", compute={"processes": 2})
    assert project.run("backfill").json["pipelines"]["pics"]["counts"]["encoded"] == 2
    assert project.status("pics")["state"] == "fresh"
    assert Cache(project.root / "cache").get("b.png").shape == (16, 4, 16)
