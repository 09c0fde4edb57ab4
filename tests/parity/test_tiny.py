import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.parity import tiny
from tensorkiln.parity.generation import choose
from tensorkiln.parity.prefixes import chunks
from tensorkiln.parity.report import check_decoder
from tensorkiln.parity.settings import ParitySettings


@pytest.fixture(scope="module")
def trained():
    return tiny.train()


@pytest.fixture
def decoder(trained, monkeypatch):
    monkeypatch.setattr(tiny, "train", lambda: trained)
    return trained[0]


def failed_checks(decoder):
    report, checks = check_decoder(decoder, ParitySettings())
    failed = {check.name for check in checks if check.blocks}
    assert report["passed"] == (not failed)
    return failed


def test_report_of_the_tiny_decoder(cli, trained):
    report = cli("parity", "--json").json
    assert report["passed"]
    assert report["prefix_checks"] == 20
    assert report["maximum_logit_error"] <= report["tolerance"] == 1e-5
    assert min(report["wrong_position_error"], report["wrong_layer_cache_error"]) > 0.1
    assert report["training_final_validation_loss"] == trained[1]
    assert trained[1] == pytest.approx(math.log(2) / 2, abs=0.02)
    for name in ("greedy", "sampled"):
        assert " ".join(report[name]["tokens"]) in tiny.SENTENCES
        assert [tiny.TOKENS[token] for token in report[name]["ids"]] == report[name]["tokens"]
        assert (report[name]["stop"], report[name]["cached_positions"]) == ("eos", 4)
    size = report["cache_at_context_limit"]
    assert size["shape_per_tensor_per_layer"] == [1, 2, 4, 2]
    assert (size["scalars"], size["float32_bytes"]) == (64, 256)
    assert report["torch_version"] == torch.__version__


def test_generation_stops_on_the_context(cli, decoder):
    greedy = cli("parity", "--prompt", "<bos> B C", "--context", 3, "--json").json["greedy"]
    assert greedy["tokens"] == ["<bos>", "B", "C", "Y"]
    assert (greedy["stop"], greedy["cached_positions"]) == ("context", 3)


def test_temperature_zero_is_greedy_and_seeds_matter(cli, decoder):
    cold = cli("parity", "--temperature", 0, "--json").json
    assert cold["sampled"] == cold["greedy"]
    texts = [cli("parity", "--seed", seed, "--json").json["sampled"]["ids"] for seed in range(6)]
    assert len(set(map(tuple, texts))) > 1


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--temperature", "-0.5"),
        ("--temperature", "nan"),
        ("--top-k", "0"),
        ("--top-k", "9"),
        ("--prompt", "<bos> A C X <eos>"),
        ("--prompt", "<bos> Z"),
        ("--prompt", ""),
        ("--context", "5"),
        ("--dtype", "bfloat16"),
    ],
)
def test_impossible_requests_are_refused(cli, decoder, flag, value):
    assert flag in cli("parity", f"{flag}={value}", status=2).err


def test_a_cache_that_forgets_positions_fails(cli, decoder, monkeypatch):
    step = decoder.step
    monkeypatch.setattr(decoder, "step", lambda *given, **_: step(*given, at_position_zero=True))
    assert {"cached_logits", "greedy", "sampled"} <= failed_checks(decoder)
    assert "NOT shown" in cli("parity", status=1).out
    assert cli("parity", "--json", status=1).json["passed"] is False


def test_a_fault_that_shows_only_in_chunks_fails(decoder, monkeypatch):
    step = decoder.step

    def wrong_in_later_chunks(ids, cache, prefix, **options):
        logits, longer = step(ids, cache, prefix, **options)
        return logits + 1e-3 * (len(ids) > 1 and cache is not None), longer

    monkeypatch.setattr(decoder, "step", wrong_in_later_chunks)
    assert failed_checks(decoder) == {"cached_logits"}


def test_the_same_tokens_from_other_logits_fail(decoder, monkeypatch):
    full = decoder.full
    monkeypatch.setattr(decoder, "full", lambda *given: full(*given) + 1e-3)
    assert {"greedy", "sampled"} <= failed_checks(decoder)


def test_logits_that_are_not_numbers_fail(decoder, monkeypatch):
    full = decoder.full
    monkeypatch.setattr(decoder, "full", lambda *given: full(*given) * math.nan)
    assert "cached_logits" in failed_checks(decoder)


def test_a_tolerance_that_lets_the_controls_through_fails(decoder, monkeypatch):
    monkeypatch.setattr(decoder, "tolerance", lambda scale: 1e3)
    assert failed_checks(decoder) == {"wrong_position", "wrong_layer_cache"}


def test_a_cache_that_grows_otherwise_than_predicted_fails(decoder, monkeypatch):
    layers = decoder.layers
    monkeypatch.setattr(
        decoder, "layers", lambda cache: [one._replace(most_positions=2) for one in layers(cache)]
    )
    assert failed_checks(decoder) == {"cache_size"}


def test_a_tie_tipped_by_rounding_is_a_warning(decoder, monkeypatch):
    step = decoder.step

    def tied(logits, nudge):
        logits[:, 1], logits[:, 2] = 20, 20 + nudge
        return logits

    def cached(*given, **options):
        logits, cache = step(*given, **options)
        return tied(logits, 4e-6), cache

    full = decoder.full
    monkeypatch.setattr(decoder, "full", lambda *given: tied(full(*given), -4e-6))
    monkeypatch.setattr(decoder, "step", cached)
    greedy = next(c for c in check_decoder(decoder, ParitySettings())[1] if c.name == "greedy")
    assert (greedy.passed, greedy.blocking) == (False, False)


def test_sampling_follows_temperature_and_top_k():
    logits, generator = torch.tensor([0.0, 2 * math.log(3), -1.0]), torch.Generator().manual_seed(0)
    draws = [choose(logits, 2.0, 2, generator) for _ in range(2000)]
    assert set(draws) == {0, 1}
    assert draws.count(1) / 2000 == pytest.approx(0.75, abs=0.03)
    assert choose(logits, 1e-320, 3, generator) == 1


@given(st.integers(1, 40), st.integers(0, 40), st.integers(1, 9))
def test_chunks_cover_a_sequence_and_keep_its_prefix_whole(length, prefix, size):
    prefix = min(prefix, length)
    steps = chunks(length, prefix, size)
    assert [token for start, end in steps for token in range(start, end)] == list(range(length))
    assert steps[0][1] >= prefix
    assert all(0 < end - start <= size for start, end in steps[bool(prefix) :])
