from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorkiln.core.errors import InputError
from tensorkiln.project.file import load_project

ENTRY = "embeddings:\n  train:\n    model: org/name\n    prompts: [prompts/]\n    out: cache\n"


def load(tmp_path, text):
    (tmp_path / "tensorkiln.yaml").write_text(text)
    return load_project(tmp_path)


def test_paths_are_relative_to_the_file_and_keys_mirror_the_flags(tmp_path):
    (tmp_path / "local").mkdir()
    second = "  other:\n    model: local\n    prompts: ~/a.csv\n    out: /b\n    shard-size: 3\n"
    entries = load(tmp_path, ENTRY + second + "compute:\n").settings.embeddings
    train, other = entries["train"], entries["other"]
    assert (train.model, train.out) == ("org/name", tmp_path / "cache")
    assert train.prompts == [tmp_path / "prompts"]
    assert (train.prune, train.max_removed) == (True, "auto")
    assert (other.model, other.shard_size) == (str(tmp_path / "local"), 3)
    assert (other.prompts, other.out) == ([Path.home() / "a.csv"], Path("/b"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            ENTRY + "    shard_sise: 3",
            "line 6, embeddings.train.shard_sise: unknown key. Did you mean shard_size?",
        ),
        (ENTRY + "    device: cdua", "not 'cdua'. Did you mean cuda?"),
        (
            ENTRY + "    shard_size: 0",
            "line 6, embeddings.train.shard_size: Input should be greater",
        ),
        (ENTRY + "    system: no", "Put it in quotes"),
        (ENTRY + "    out: other", "line 6: out is already given on line 5"),
        (ENTRY + "compute:\n  processes: atuo", "Did you mean auto?"),
        (ENTRY + "compute:\n  zzzz: 1", "Valid: "),
        (ENTRY.replace("embeddings", "embedings"), "Did you mean embeddings?"),
        (ENTRY.replace("    out: cache\n", ""), "line 2, embeddings.train: the key out is missing"),
        (ENTRY.replace("train", "my-cache"), "a name is a letter"),
        (ENTRY.replace("[prompts/]", "*.csv"), "line 4: not valid YAML"),
        (ENTRY + ENTRY.replace("embeddings:\n  train", "  two"), "train writes there too"),
        (ENTRY + ENTRY.replace("embeddings:\n  train", "  train_"), "the steps of train clash"),
        (ENTRY.replace("out: cache", r'out: "a\0"'), "line 5, embeddings.train.out: "),
        ("recipes:\n  wan: {layer: 1}", "wan is a built-in recipe"),
        ("recipes:\n  ours: {layr: 1}", "line 2, recipes.ours.layr: unknown key. Did you mean"),
        ("- a list", "needs keys and values"),
        ("format: 2", "Upgrade tensorkiln"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_mistake_gets_its_place_and_a_remedy(tmp_path, text, message):
    with pytest.raises(InputError, match=r"tensorkiln\.yaml") as raised:
        load(tmp_path, text)
    assert message in str(raised.value)


def test_a_project_names_its_own_recipes(tmp_path):
    project = load(tmp_path, ENTRY + "    recipe: ours\nrecipes:\n  ours: {max-length: 77}\n")
    assert project.settings.embeddings["train"].recipe.max_length == 77


words = st.sampled_from(["embeddings", "compute", "train", "model", "prompts", "out", "auto", ""])
documents = st.recursive(
    words | st.integers() | st.none() | st.booleans(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(words | st.integers(), inner, max_size=4)
    ),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(documents, st.sampled_from(["file", "entry"]))
def test_any_document_loads_or_is_explained(tmp_path, document, where):
    content = document if where == "file" else {"embeddings": {"train": document}}
    try:
        outcome = str(load(tmp_path, yaml.safe_dump(content, sort_keys=False)).path)
    except InputError as error:
        outcome = str(error)
    assert "tensorkiln.yaml" in outcome


def test_init_writes_a_project_and_never_overwrites_one(cli, tmp_path):
    cli("init", tmp_path / "new")
    assert list(load_project(tmp_path / "new").settings.embeddings) == ["train"]
    assert "is there already" in cli("init", tmp_path / "new", status=2).err
    assert "is not empty" in cli("init", tmp_path, "--demo", status=2).err
    assert "tensorkiln init" in cli("status", "--project", tmp_path, status=2).err
