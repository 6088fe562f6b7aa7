import pytest
from support.chats import give_tokenizer
from support.models import save_tiny_llama


@pytest.fixture
def llama(tmp_path):
    """The tokenizer of the model `base`."""
    return give_tokenizer(save_tiny_llama(tmp_path / "base"))
