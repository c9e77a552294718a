"""Real servers with SmolLM2, each started once."""

import pytest

from tests.helpers.model_servers import CHAT_MODEL, llama_server, transformers_server, write_gguf


@pytest.fixture(scope="session")
def gguf_file(tmp_path_factory):
    return write_gguf(CHAT_MODEL, tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture(scope="session")
def llama(gguf_file):
    with llama_server(gguf_file, gguf_file.with_name("chat.log"), "--ctx-size", "2048") as url:
        yield url


@pytest.fixture(scope="session")
def llama_embedder(gguf_file):
    with llama_server(gguf_file, gguf_file.with_name("embed.log"), "--embeddings", "--pooling", "mean") as url:
        yield url


@pytest.fixture(scope="session")
def transformers_serve(tmp_path_factory):
    with transformers_server(CHAT_MODEL, tmp_path_factory.mktemp("serve") / "log") as url:
        yield url
