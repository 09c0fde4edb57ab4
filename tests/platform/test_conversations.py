from tensorkiln import Cache
from tests.conversations.chats import CHATS, expected_tokens, make_chat_model, said, write_chats
from tests.tiny import make_tokenizer


def test_a_project_caches_conversations(project):
    make_chat_model(project.root / "model")
    write_chats(project.root / "chats.jsonl", CHATS | {"alone": [said("user", "Hi")]})
    entry = {"model": "model", "prompts": "chats.jsonl", "out": "cache", "top_logprobs": 3}
    project.configure(embeddings={"chats": entry | {"compute_dtype": "float32"}})
    project.run("backfill")
    assert project.status("chats")["state"] == "fresh"
    assert project.metadata("chats", "prompt_table")["no_assistant"] == 1
    assert project.check("chats", "cache", "agrees_with_plain_pass").passed
    tensors = Cache(project.root / "cache").tensors("quoted")
    ids, mask = expected_tokens(make_tokenizer(), CHATS["quoted"])
    assert tensors["assistant_mask"].tolist() == mask
    assert tensors["top_logprobs"].shape == (len(ids), 3)
