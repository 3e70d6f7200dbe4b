"""Each field, query parameter and option of the server takes effect, or is refused by name."""

import numpy as np
import pytest
from fixtures import MODELS, reference
from servers import EVERY_TASK, client_of, loaded, serving

from graphrt.serve.prompts import EmbeddingDefaults

pytestmark = pytest.mark.xdist_group("server")
PROMPTS = MODELS / "sentence-prompts"  # "the query: " by default, and "a film. " for documents.
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3}
RANK = {"query": "a", "documents": ["the cat", "a film"]}


@pytest.fixture(scope="module")
def client():
    with client_of(*EVERY_TASK) as client:
        yield client


@pytest.fixture(scope="module")
def examples(client):
    return {
        path: methods["post"]["requestBody"]["content"]["application/json"]["example"]
        for path, methods in client.get("/openapi.json").json()["paths"].items()
        if "post" in methods
    }


def with_field(value, name, extra):
    """Copies of a JSON value, each with one more field in another of its objects."""
    if isinstance(value, dict):
        yield value | {name: extra}
        for key in value:
            yield from (value | {key: x} for x in with_field(value[key], name, extra))
    elif isinstance(value, list):
        yield from ([x, *value[1:]] for x in with_field(value[0], name, extra))


def vector(prefix):
    return loaded(PROMPTS).embed("the cat", prompt=prefix, normalize=True)


def test_every_route_refuses_an_unknown_field_unless_it_is_null(client, examples):
    examples = [
        *examples.items(),
        ("/predict", {"inputs": "a", "parameters": {}}),
        ("/similarity", examples["/similarity"] | {"parameters": {}}),
        ("/v1/completions", {"prompt": "a", "stream_options": {}}),
        (
            "/v1/chat/completions",
            CHAT | {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
        ),
    ]
    for path, example in examples:
        for body in with_field(example, "x-colour", 0):
            reply = client.post(path, json=body)
            assert reply.status_code in (400, 422) and "x-colour" in reply.text, (path, body)
        for body in with_field(example, "x-colour", None):
            assert client.post(path, json=body).status_code == 200, (path, body)


def test_every_route_refuses_an_unknown_query_parameter(client, examples):
    replies = [client.post(f"{path}?colour=1", json=body) for path, body in examples.items()]
    replies += [client.get(f"{x}?colour=1") for x in ("/info", "/v1/models")]
    assert all(client.get(f"{x}?t=1").status_code == 200 for x in ("/health", "/metrics"))
    dropped = {"inputs": "a", "options": {"normalize": False}}
    assert "give it beside inputs" in client.post("/embed", json=dropped).text
    assert "Upgrade" in client.post("/embed", json={}, headers={"Upgrade": "h2c"}).text
    for reply in replies:
        assert reply.status_code in (400, 422) and "colour" in reply.text, reply.url
    assert "no body" in client.request("GET", "/info", json={"model": "llama"}).text
    assert "twice" in client.get("/info?model=llama&model=bert.tag").text
    assert client.get("/info?model=llama&api-version=1").json()["model_id"] == "llama"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/rerank", RANK, "/v1/rerank"),
        ("/", RANK, "/v1/rerank"),
        ("/v1/rerank", {"query": "a", "texts": ["a"]}, "/rerank"),
        ("/embed", b'{"inputs": "a", "inputs": "b"}', "inputs: this is given twice"),
        ("/embed", b'{"inputs": "a", "\\ud800": 1}', "not supported"),
        ("/embed", {"inputs": "a", "encoding_format": "base64"}, "encoding_format"),
        ("/embed", {"inputs": "a", "parameters": {"normalize": False}}, "parameters"),
        ("/embed", {"inputs": "a", "prompt": "", "prompt_name": "query"}, "only one of"),
        ("/v1/embeddings", {"input": "a", "input_type": "clustering"}, "input_type"),
        ("/v1/rerank", RANK | {"documents": ["a " * 99], "max_chunks_per_doc": 2}, "max_chunks"),
        ("/v1/rerank", RANK | {"rank_fields": ["text", "titel"]}, "titel"),
        ("/v2/rerank", RANK | {"relevant_spans": {"mode": "enabled"}}, "relevant_spans"),
        ("/v1/chat/completions", CHAT | {"max_completion_tokens": 4}, "max_completion_tokens"),
        ("/v1/chat/completions", CHAT | {"reasoning_effort": "high"}, "reasoning_effort"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, "content"),
        ("/v1/completions", {"prompt": "a", "logprobs": 0}, "logprobs"),
        (
            "/predict",
            {"inputs": "a", "raw_scores": True, "parameters": {"function_to_apply": "softmax"}},
            "raw_scores",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_would_have_no_effect_is_refused(client, path, body, cause):
    reply = client.post(path, **{"content" if isinstance(body, bytes) else "json": body})
    assert reply.status_code in (400, 422) and cause in reply.text, reply.text


@pytest.mark.parametrize(
    ("path", "harmless"),
    [
        ("/v1/embeddings", {"user": "u", "dimensions": None, "encoding_format": None}),
        ("/", {"parameters": {}, "options": {"wait_for_model": True}, "encoding_format": "float"}),
        ("/rerank", {"raw_scores": None, "return_text": False}),
        ("/v1/rerank", {"max_chunks_per_doc": 10}),
        ("/v2/rerank", {"priority": 3, "max_tokens_per_doc": 4096}),
        ("/v1/completions", {"n": 1, "logit_bias": {}, "frequency_penalty": 0.0, "user": "u"}),
        ("/v1/chat/completions", {"store": False, "metadata": {"a": "b"}, "tool_choice": "auto"}),
    ],
)
def test_what_cannot_change_a_result_is_accepted(client, examples, path, harmless):
    plain, found = (client.post(path, json=examples[path] | x).json() for x in ({}, harmless))
    if isinstance(plain, dict):
        found |= {key: plain[key] for key in ("id", "created") if key in plain}
    assert found == plain


def test_sampling_fields_reach_the_decoder(client):
    def text(**fields):
        body = {"prompt": "the cat", "max_tokens": 12, "seed": 1} | fields
        return client.post("/v1/completions", json=body).json()["choices"][0]["text"]

    greedy = text(temperature=0)
    assert text(temperature=9) != greedy != text(temperature=0, repetition_penalty=0.1)
    for narrow in ({"top_k": 1}, {"min_p": 1.0}, {"generation_config": {"top_k": 1}}):
        assert text(temperature=9, **narrow) == greedy


def test_an_assistant_may_have_said_nothing(client):
    def choices(**message):
        messages = [*CHAT["messages"], {"role": "assistant", **message}, *CHAT["messages"]]
        reply = client.post("/v1/chat/completions", json=CHAT | {"messages": messages})
        return reply.json()["choices"]

    assert choices(content=None, refusal=None, annotations=[]) == choices(content="")


@pytest.mark.parametrize(
    ("fields", "prefix"),
    [
        ({}, "the query: "),
        ({"prompt": "not it "}, "not it "),
        ({"prompt": ""}, ""),
        ({"prompt_name": "document"}, "a film. "),
        ({"input_type": "search_query"}, "the query: "),
        ({"input_type": "passage"}, "a film. "),
    ],
)
def test_a_request_chooses_its_prompt(client, fields, prefix):
    tei = client.post("/embed", json={"inputs": "the cat"} | fields).json()[0]
    openai = client.post("/v1/embeddings", json={"input": "the cat"} | fields).json()["data"][0]
    for found in (tei, openai["embedding"]):
        np.testing.assert_array_equal(np.float32(found), vector(prefix))
    (tokens,) = client.post("/tokenize", json={"inputs": "the cat"} | fields).json()
    assert [x["id"] for x in tokens] == loaded(PROMPTS).tokenize(prefix + "the cat")


@pytest.mark.parametrize(
    ("defaults", "prefix"),
    [({"prompt": ""}, ""), ({"prompt": "it "}, "it "), ({"prompt_name": "document"}, "a film. ")],
)
def test_the_servers_default_prompt_yields_only_to_the_requests(defaults, prefix):
    with client_of(PROMPTS, defaults=EmbeddingDefaults(**defaults)) as client:
        for fields, wanted in [({}, prefix), ({"prompt_name": "query"}, "the query: ")]:
            (found,) = client.post("/embed", json={"inputs": "the cat"} | fields).json()
            np.testing.assert_array_equal(np.float32(found), vector(wanted))


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--default-prompt", "--default-prompt-name"])
def test_an_empty_default_prompt_turns_the_checkpoints_off(option):
    with serving("-m", PROMPTS, "--precision", "f32", option, "") as server:
        (found,) = server.call("/embed", {"inputs": "the cat"})[1]
    np.testing.assert_array_equal(np.float32(found), vector(""))


def test_input_type_needs_a_checkpoint_with_prompts():
    with client_of(MODELS / "bert") as client:
        reply = client.post("/v1/embeddings", json={"input": "a", "input_type": "query"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "input_type")


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (PROMPTS, ["--default-prompt-name", "title"], "no prompt named 'title'"),
        (PROMPTS, ["--default-prompt", "a", "--default-prompt-name", "query"], "not both"),
        (MODELS / "cross-encoder", ["--default-prompt", "a"], "--default-prompt"),
        (PROMPTS, ["--cors-allow-origin", "example.com"], "--cors-allow-origin"),
        (PROMPTS, ["--cors-allow-origin", "https://*.example.com"], "--cors-allow-origin"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(run, model, options, cause):
    status, _, errors = run("serve", "-m", model, "--port", 0, "--precision", "f32", *options)
    assert status and cause in errors


def test_a_cross_encoder_embeds_only_with_a_pooling(examples):
    folder = MODELS / "cross-encoder"
    with client_of(folder) as client:
        assert client.post("/rerank", json=examples["/rerank"]).status_code == 200
        for path in ("/embed", "/embed_all", "/similarity", "/v1/embeddings"):
            reply = client.post(path, json=examples[path])
            assert reply.status_code == 424 and "--pooling" in reply.text, path
            assert str(MODELS) not in reply.text
    with client_of(folder, defaults=EmbeddingDefaults(pooling="cls")) as client:
        (found,) = client.post("/embed", json={"inputs": "a"}).json()
    np.testing.assert_array_equal(np.float32(found), loaded(folder).embed("a", "cls", True))


@pytest.mark.slow
def test_a_regression_models_prediction_has_no_sigmoid():
    folder = MODELS / "bert-regression"
    expected = reference(folder.name)
    with client_of(folder) as client:
        found = client.post("/predict", json={"inputs": expected.texts[0]}).json()
    np.testing.assert_allclose(
        [x["score"] for x in found], -np.sort(-expected.logits[0]), atol=2e-5
    )
