import io
import json
import subprocess
import sys

import numpy as np
from PIL import Image

from tensorkiln.store.format.rows import Row
from tensorkiln.vision.preview import preview_media
from tests.vision.helpers import grey_frames, write_video


def test_it_shows_images_and_clips_and_survives_a_bad_file(tmp_path):
    Image.new("RGB", (400, 3), "red").save(tmp_path / "thin.png")
    Image.new("RGB", (40, 30), "red").save(tmp_path / "a.png")
    write_video(tmp_path / "b.mp4", grey_frames(2))
    items = [("a\n猫", "image", "a.png"), ("b", "video", "b.mp4"), ("c", "image", "gone.png")]
    items += [("thin", "image", "thin.png")]
    rows = [Row(id, "", str(tmp_path / n), 1, json.dumps({"kind": kind})) for id, kind, n in items]
    png = preview_media(rows * 3).contact_sheet
    sheet = Image.open(io.BytesIO(png)).convert("RGB")
    assert sheet.size == (606, 504)
    centres = np.asarray(sheet)[78, [78, 228]]
    assert np.abs(centres - np.array([[255, 0, 0], [0, 0, 0]])).max() < 10


def test_it_needs_no_torch(tmp_path):
    script = (
        "import sys, pathlib; from tensorkiln.media.contact_sheet import thumbnail; "
        "thumbnail(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    clip = write_video(tmp_path / "a.mp4", grey_frames(2))
    subprocess.run([sys.executable, "-c", script, clip], check=True)
