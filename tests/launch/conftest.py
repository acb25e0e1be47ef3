import pytest

from tests.launch.tiny import chat, save_model, write_rows


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model_with_dropout(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), dropout=0.2)


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Eleven rows, so that steps straddle epochs, with very unequal numbers of labelled tokens."""
    rows = [chat(f"Count to {n}.", " ".join(map(str, range(1, n + 1)))) for n in range(1, 12)]
    return write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", rows)
