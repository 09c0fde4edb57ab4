import io

import numpy as np
from PIL import Image

from tensorkiln.vision.contact_sheet import contact_sheet
from tests.vision.helpers import grey_frames, write_video


def test_it_shows_images_and_clips_and_survives_a_bad_file(tmp_path):
    Image.new("RGB", (400, 3), "red").save(tmp_path / "thin.png")
    Image.new("RGB", (40, 30), "red").save(tmp_path / "a.png")
    write_video(tmp_path / "b.mp4", grey_frames(2))
    items = [("a\n猫", "image", "a.png"), ("b", "video", "b.mp4"), ("c", "image", "gone.png")]
    items += [("thin", "image", "thin.png")]
    png = contact_sheet([(*item[:2], tmp_path / item[2]) for item in items] * 9)
    sheet = Image.open(io.BytesIO(png)).convert("RGB")
    assert sheet.size == (606, 504)
    centres = np.asarray(sheet)[78, [78, 228]]
    assert np.abs(centres - np.array([[255, 0, 0], [0, 0, 0]])).max() < 10
