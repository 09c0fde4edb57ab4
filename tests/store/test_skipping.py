"""`--on-error skip` means the same wherever an input turns out to be bad."""

from pathlib import Path

import pytest

from tensorkiln import Cache, KilnError
from tensorkiln.store.upkeep.verify import verify
from tests.store.toy import place_of
from tests.tiny import write_prompts

GOOD = {"a": "ant", "b": "bear", "c": "camel"}
WHERE = pytest.mark.parametrize("bad", ["?bear", "!bear"], ids=["measuring", "encoding"])


@WHERE
def test_an_id_that_turns_bad_keeps_its_tensor_until_it_is_pruned(toy, bad):
    toy.update(GOOD)
    rows = GOOD | {"b": bad, "c": "cat", "new": bad}
    for _ in range(2):
        result = toy.update(rows, on_error="skip", prune=False)
        assert (result["rows"], result["skipped"], result["kept"]) == (3, 2, 1)
        toy.assert_holds(GOOD | {"c": "cat"})
        assert Cache(toy.root).info("b")["source"] == "bear"
    assert toy.encoded == []

    assert toy.update(rows, on_error="skip", prune=True)["kept"] == 0
    toy.assert_holds({"a": "ant", "c": "cat"})


@WHERE
def test_the_kept_tensor_survives_later_edits_gc_and_a_lost_catalogue(toy, bad):
    toy.update(GOOD)
    rows = {"a": "asp", "b": bad, "c": "cat"}
    toy.update(rows, on_error="skip", prune=False)
    toy.segment()[0].unlink()
    toy.update(rows, on_error="skip", prune=False)
    toy.assert_holds(rows | {"b": "bear"})
    toy.gc()
    toy.update(rows | {"d": "deer"}, on_error="skip", prune=False)
    toy.gc()
    toy.assert_holds(rows | {"b": "bear", "d": "deer"})
    assert not verify(toy.folder, mark=False).damaged


@WHERE
def test_a_tensor_of_another_model_never_stands_in(toy, bad):
    toy.update(GOOD)
    toy.update(GOOD | {"b": bad}, on_error="skip", prune=False, model="two", rebuild=True)
    toy.assert_holds({"a": "ant", "c": "camel"}, "two")


@pytest.mark.parametrize(
    ("unread", "left"), [("toy", GOOD), ("./toy", GOOD), (".", GOOD), ("elsewhere", {"a": "ant"})]
)
def test_pruning_spares_the_rows_of_a_file_that_could_not_be_read(toy, unread, left):
    toy.update(GOOD)
    toy.unread = [unread]
    toy.update({"a": "ant"}, on_error="skip", prune=True)
    toy.assert_holds(left)


def test_pruning_spares_a_skipped_file_that_has_moved(cli, tiny_model, tmp_path, monkeypatch):
    def run(*flags):
        paths = ["--model", tiny_model(), "--prompts", ".", "--out", tmp_path / "cache"]
        cli("embed", *paths, "--prune", *flags)
        return list(Cache(tmp_path / "cache"))

    write_prompts(tmp_path / "p/a.jsonl", {"ant": "an ant", "asp": "an asp", "ape": "an ape"})
    write_prompts(tmp_path / "p/b.jsonl", {"bee": "a bee"})
    monkeypatch.chdir(tmp_path / "p")
    run()
    write_prompts(Path("a.jsonl"), {"ant": "an ant", "ape": "an ape"})
    write_prompts(Path("b.jsonl"), {"bee": "a bee", "asp": "an asp"})
    run()
    write_prompts(Path("a.jsonl"), {"ant": "an ant"})
    Path("b.jsonl").rename("c.jsonl").write_bytes(bytes(9))
    assert run("--on-error", "skip") == ["", "ant", "asp", "bee"]


@WHERE
def test_a_kept_tensor_outlasts_a_lost_catalogue_with_a_lost_shard(toy, bad):
    toy.update(GOOD)
    toy.update(GOOD | {"b": bad}, on_error="skip", prune=False)
    shard, _ = place_of(toy.root, "c")
    toy.segment()[0].unlink()
    shard.unlink()
    toy.repair()
    assert toy.encoded == ["camel"]
    toy.assert_holds(GOOD)


def test_pruning_spares_ids_that_may_have_moved_to_a_skipped_file_unseen(toy):
    toy.update(GOOD)
    toy.file(".kiln/plan.json").unlink()  # and with it, the file that last had each id
    toy.unread = ["other"]
    for shard_size in (2, 3):
        assert toy.update({"a": "ant"}, on_error="skip", shard_size=shard_size)["kept"] == 2
    toy.unread = []
    assert toy.update({"a": "ant"}, on_error="skip", shard_size=4)["removed"] == 2


@WHERE
@pytest.mark.parametrize(("prune", "removed", "tokens"), [(True, 1, 6), (False, 0, 10)])
def test_the_counts_are_of_what_was_published(toy, bad, prune, removed, tokens):
    toy.update(GOOD)
    done = toy.update(GOOD | {"b": bad, "c": "cat", "new": bad}, on_error="skip", prune=prune)
    assert (done["added"], done["changed"], done["removed"]) == (0, 1, removed)
    assert (done["total_tokens"], done["total_bytes"]) == (tokens, 16 * tokens)


@WHERE
def test_an_id_that_is_pruned_for_being_bad_counts_as_removed(toy, bad):
    toy.update(GOOD)
    with pytest.raises(KilnError, match="would remove 1 of the 3 ids"):
        toy.update(GOOD | {"b": bad}, on_error="skip", max_removed=0)
    toy.assert_holds(GOOD)
    assert toy.update(GOOD | {"b": bad}, on_error="skip", max_removed=1)["removed"] == 1
