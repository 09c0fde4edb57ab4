"""What a program can rely on, as lines of text. It runs under version 0.1.0 too.

`PYTHONPATH=CHECKOUT python released_surface.py` printed `written_by_0_1_0_surface.txt`.
"""

import inspect
from pathlib import Path

import tensorkiln
from tensorkiln.cli.main import COMMANDS, _app
from tensorkiln.project.file import load_project

PROJECT = """
embeddings: {prompts: {model: ./model, prompts: [prompts/], out: caches/prompts}}
media: {media: {model: ./model, media: [media/], out: caches/media}}
probes: {probes: {self_root: a, causal_root: b, hy_root: c, output_root: probes}}
checkpoints: {release: {ckpt_path: run, out_dir: releases}}
"""


def calls():
    for name in set(tensorkiln.__all__) - {"KilnError"}:
        thing = getattr(tensorkiln, name)
        members = vars(thing) if inspect.isclass(thing) else {"__call__": thing}
        for member, value in members.items():
            if member.startswith("_") and not (member.endswith("__") and callable(value)):
                continue
            yield f"{name}.{member}"
            parameters = inspect.signature(value).parameters if callable(value) else {}
            for place, one in enumerate(parameters.values()):
                where = "keyword" if one.kind is one.KEYWORD_ONLY else place
                yield f"{name}.{member} {one.name} {where}"


def flags(command, path):
    for name in command:
        if not name.startswith("-"):
            yield from flags(command[name], f"{path} {name}")
    if command.default_command:
        for argument in command.assemble_argument_collection():
            for name in argument.names if argument.parse else ():
                yield f"{path} {name}"
                yield from (f"{path} {name} {choice}" for choice in argument.get_choices() or ())


def keys(project):
    settings = project.settings
    parts = {"": settings, "compute": settings.compute, "sensors": settings.sensors}
    parts |= {section: entry for section, _, entry in project.entries}
    return [f"key {part}.{key}" for part, one in parts.items() for key in type(one).model_fields]


def dagster_names(folder):
    definitions = tensorkiln.project_definitions(folder)
    repository = definitions.get_repository_def()
    graph = repository.asset_graph
    yield from (f"asset {key.to_user_string()}" for key in graph.get_all_asset_keys())
    yield from (f"check {key.to_user_string()}" for key in graph.asset_check_keys)
    yield from (f"job {job.name}" for job in definitions.jobs)
    yield from (f"sensor {sensor.name}" for sensor in repository.sensor_defs)
    yield from (f"resource {key}" for key in definitions.resources)


def surface(folder):
    (folder / "tensorkiln.yaml").write_text(PROJECT)
    app = _app()
    commands = (line for name in COMMANDS for line in flags(app[name], name))
    return {*calls(), *commands, *keys(load_project(folder)), *dagster_names(folder)}


if __name__ == "__main__":
    print(*sorted(surface(Path.cwd())), sep="\n")
