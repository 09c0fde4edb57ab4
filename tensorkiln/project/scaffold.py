"""What `tensorkiln init` writes."""

from importlib.resources import files
from pathlib import Path

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.atomic import replacing
from tensorkiln.project.file import FILE_NAME

_TEMPLATES = files(__package__) / "templates"


def create_project(folder: Path, *, demo: bool) -> None:
    if (folder / FILE_NAME).exists():
        raise InputError(f"{folder / FILE_NAME} is there already. Choose another folder.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder.")
    if demo and folder.exists() and any(not one.name.startswith(".") for one in folder.iterdir()):
        raise InputError(f"{folder} is not empty, and the demo's inputs need a folder that is.")
    (folder / "prompts").mkdir(parents=True, exist_ok=True)
    if demo:
        _write_demo_inputs(folder)
    with replacing(folder / FILE_NAME) as temporary:
        temporary.write_bytes((_TEMPLATES / ("demo.yaml" if demo else "new.yaml")).read_bytes())


def _write_demo_inputs(folder: Path) -> None:
    from tensorkiln.checkpoints.hrm.demo import make_run
    from tensorkiln.probes.demo import write_demo_snapshots
    from tensorkiln.training.demo import write_photos, write_random_flux
    from tensorkiln.vision.ming.demo import write_demo

    write_demo(folder)
    write_photos(folder / "photos")
    write_random_flux(folder / "models/random-flux")
    make_run(folder / "runs/reverse_digits")
    write_demo_snapshots(folder / "synthetic_snapshots")
    (folder / "prompts/demo.jsonl").write_bytes((_TEMPLATES / "prompts.jsonl").read_bytes())
    (folder / "digits.txt").write_text("1234\n2718\n3141\n")
    (folder / "examples").mkdir()
    for example in (_TEMPLATES / "examples").iterdir():
        if example.name.endswith(".py"):
            (folder / "examples" / example.name).write_bytes(example.read_bytes())
