import json
import secrets

import pytest

import kvbaton
from kvbaton.config import ClusterConfig
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_router.request.planner import Planner


class Api:
    """Raw HTTP, for what the `openai` package would hide or refuse to send. Requests are greedy and short."""

    def __init__(self, router):
        self.http = router.http

    def post(self, endpoint, **fields):
        path, start = {
            "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Name a colour."}]}),
            "complete": ("/v1/completions", {"prompt": "The capital of France is"}),
        }[endpoint]
        return self.http.post(path, content=json.dumps(start | {"temperature": 0, "max_tokens": 4} | fields))

    def whole(self, endpoint, **fields):
        response = self.post(endpoint, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, endpoint, **fields):
        response = self.post(endpoint, stream=True, **fields)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done = [line.removeprefix(b"data: ") for line in response.content.split(b"\n") if line[:1] == b"d"]
        assert done == b"[DONE]"
        return [json.loads(event) for event in events]

    def text(self, **fields):
        """A completion's text, which must be the same streamed and not."""
        text = self.whole("complete", **fields)["choices"][0]["text"]
        assert "".join(chunk["choices"][0]["text"] for chunk in self.chunks("complete", **fields)) == text
        return text

    def tokens(self, prompt=None, **fields):
        return self.http.post("/tokenize", json={"prompt": prompt, **fields}).raise_for_status().json()["tokens"]

    def rendered(self, **fields):
        """A conversation as the model sees it."""
        return self.http.post("/detokenize", json={"tokens": self.tokens(**fields)}).json()["prompt"]


@pytest.fixture(scope="session")
def api(cluster):
    return Api(cluster)


@pytest.fixture(scope="session")
def api_of():
    return Api


@pytest.fixture(scope="session")
def client(cluster):
    with kvbaton.Client(cluster.grpc_address) as connected:
        yield connected


@pytest.fixture(scope="session")
def vocabulary(smol):
    return Vocabulary.load(smol)


@pytest.fixture(scope="session")
def planner(smol, vocabulary):
    return Planner(ClusterConfig(reasoning_parser="think"), smol, vocabulary)


@pytest.fixture
def cold_tokens():
    """Makes prompts whose first token no other prompt in the cache has."""
    return lambda length: [next(_FIRST_TOKENS), *(1000 + secrets.randbelow(9000) for _ in range(length - 1))]


_FIRST_TOKENS = iter(range(47000, 48000))


@pytest.fixture(scope="session")
def weather_tool():
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Cairo"]}}, "required": ["city"]}
    return {"type": "function", "function": {"name": "weather", "parameters": parameters}}
