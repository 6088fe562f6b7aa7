import pytest
from support.post_training import save_chat_model


@pytest.fixture(autouse=True)
def tokenizer(tmp_path):
    """Of the model `base`."""
    return save_chat_model(tmp_path / "base")
