import pytest
import talkers


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return talkers.write(
        tmp_path_factory.mktemp("model"), talkers.CONFIG | {"max_position_embeddings": 1 << 18}
    )


@pytest.fixture(scope="session")
def served(folder):
    with talkers.serving(folder, "--name", "small", INTELGEMM_API_KEY="secret") as both:
        yield both
