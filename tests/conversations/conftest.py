import functools

import pytest

from tests.conversations.chats import make_chat_model, write_chats


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return functools.cache(
        lambda *given, **changes: make_chat_model(
            tmp_path_factory.mktemp("chat"), *given, **changes
        )
    )


@pytest.fixture
def embed_chats(embed, chat_model, tmp_path):
    def run(chats, *flags, model=None, status=0):
        write_chats(tmp_path / "prompts.jsonl", chats)
        return embed(None, *flags, model=model or chat_model(), status=status)

    return run
