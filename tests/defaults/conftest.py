import pytest
from support.models import save_tiny_llama


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A model of 4,096 positions, with no tokenizer and so no chat template."""
    return save_tiny_llama(
        tmp_path_factory.mktemp("base"),
        hidden_size=24,
        intermediate_size=24,
        num_hidden_layers=1,
        max_position_embeddings=4096,
        rope_theta=7777.0,
    )


@pytest.fixture
def upstream(test_data):
    """The path of one of HyperPod's own recipes, by its file name."""
    return lambda name: next((test_data / "hyperpod-recipes/recipes").rglob(f"{name}.yaml"))
