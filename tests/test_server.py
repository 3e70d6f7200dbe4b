"""The server, through others' real clients. Expected values are transformers' own."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fixtures import MODELS, reference
from foreign import with_weights
from safetensors.numpy import load_file
from servers import EVERY_TASK, client_of, connect, metric, request, serving, wait_until
from starlette.testclient import TestClient

import graphrt as rt
from graphrt.formats.tokenizer import Tokenizer
from graphrt.serve.app import create_app
from graphrt.tasks.generation.spelling import Speller

pytestmark = [
    pytest.mark.xdist_group("server"),
    pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning"),
]
FAMILIES, KEY = MODELS.parent / "families", "open sesame"
SERVED = [MODELS / "bert", MODELS / "bert-classifier", MODELS / "cross-encoder"]
SERVED += [FAMILIES / f"bert.{task}" for task in ("tag", "answer", "fill_mask")]
BERT, CLASSIFIER, RANKER = map(reference, ["bert", "bert-classifier", "cross-encoder"])
QUERY, DOCUMENTS = "the cat", ["the film was good", "a", "the cat sat on the mat", "not it"]


@pytest.fixture(scope="module")
def server():
    models = [part for model in SERVED for part in ("-m", model)]
    with serving(*models, "--precision", "f32", GRAPHRT_API_KEY=KEY) as server:
        yield server
        server.process.terminate()
        assert (server.process.wait(30), server.process.stderr.read()) == (
            0,
            "",
        )  # It logs nothing.


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-5)


def logits():
    model = rt.load(RANKER.model)
    graph = model.graph.tap("classify.logits")
    inputs = model.inputs([(QUERY, each) for each in DOCUMENTS])
    return np.array([rt.interpret(graph, **each)["classify.logits"].item() for each in inputs])


def test_openai(server):
    import openai

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == [path.name for path in SERVED]
    for options, width in [({}, 32), ({"encoding_format": "float", "dimensions": 5}, 5)]:
        raw = client.embeddings.with_raw_response.create(input=BERT.texts, model="bert", **options)
        reply = raw.parse()
        close([each.embedding for each in reply.data], unit(BERT.embeddings[:, :width]))
        assert reply.usage.total_tokens == sum(map(len, BERT.ids[: len(BERT.texts)]))
        assert raw.headers["x-truncated-inputs"] == "1"
    with pytest.raises(openai.BadRequestError, match="from 1 to 32"):
        client.embeddings.create(input="a", model="bert", dimensions=33)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(
            input=[[9906, 1917]], model="bert"
        )  # As LangChain does by default.
    with pytest.raises(openai.NotFoundError, match="bert-classifier"):
        client.embeddings.create(input="a", model="text-embedding-ada-002")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="open").models.list()


def test_langchain(server):
    from langchain_openai import OpenAIEmbeddings

    embedder = OpenAIEmbeddings(
        model="bert", base_url=f"{server.url}/v1", api_key=KEY, check_embedding_ctx_length=False
    )
    close(embedder.embed_documents(BERT.texts * 101)[-10:], unit(BERT.embeddings))


def test_cohere(server):
    import cohere

    scores = 1 / (1 + np.exp(-logits()))
    best = np.argsort(-scores)[:3].tolist()
    asked = {"model": "cross-encoder", "query": QUERY, "top_n": 3}
    first, second = (kind(KEY, base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
    objects = [{"text": each, "id": "x"} for each in DOCUMENTS]
    shown = first.rerank(documents=objects, return_documents=True, **asked)
    for reply in (shown, second.rerank(documents=DOCUMENTS, **asked)):
        assert [each.index for each in reply.results] == best
        close([each.relevance_score for each in reply.results], scores[best])
    assert shown.results[0].document.text == DOCUMENTS[best[0]]
    cut = second.rerank(documents=["not it at all"], max_tokens_per_doc=2, **asked)
    close(cut.results[0].relevance_score, scores[3])
    titled = [{"title": "a", "text": "the film"}, {"title": "the cat"}]
    shown = cohere.Client(KEY, base_url=server.url).rerank(
        documents=titled, rank_fields=["title"], return_documents=True, **asked
    )
    assert {x.index: x.document.text for x in shown.results} == {0: "the film", 1: "the cat"}
    with pytest.raises(cohere.BadRequestError, match="no inputs"):
        second.rerank(documents=[], **asked)


def test_huggingface_hub(server):
    from huggingface_hub import InferenceClient

    client, vectors = InferenceClient(server.url, token=KEY), unit(BERT.embeddings)
    close(client.feature_extraction(BERT.texts[0], normalize=False), BERT.embeddings[:1])
    close(client.sentence_similarity(BERT.texts[0], BERT.texts[2:]), vectors[2:] @ vectors[0])
    with serving("-m", CLASSIFIER.model, "--precision", "f32") as alone:
        found = InferenceClient(alone.url).text_classification(CLASSIFIER.texts[0])
        close([each.score for each in found], sorted(CLASSIFIER.scores[0], reverse=True))
        best = CLASSIFIER.logits[0].max()
        for function, score in {
            "none": best, "sigmoid": 1 / (1 + np.exp(-best)), "softmax": CLASSIFIER.scores[0].max(),
        }.items():  # fmt: skip
            (found,) = InferenceClient(alone.url).text_classification(
                CLASSIFIER.texts[0], top_k=1, function_to_apply=function
            )
            close(found.score, score)
        status, reply = alone.call("/classify", {"input": CLASSIFIER.texts[0], "model": "any"})
        assert status == 200 and isinstance(reply["result"], str)
        close(json.loads(reply["result"]), CLASSIFIER.scores[0])


def test_tei(server):
    def post(path, **body):
        status, reply = server.call(path, body)
        assert status == 200, reply
        return reply

    close(post("/embed", inputs=[BERT.texts[0], BERT.ids[2]]), unit(BERT.embeddings[[0, 2]]))
    close(post("/embed_all", inputs=BERT.texts[0])[0], BERT.hidden[0])
    left = post("/embed", inputs="film " * 99 + "the " * 46, truncation_direction="Left")
    assert left == post("/embed", inputs="the " * 46)

    pair, row = CLASSIFIER.items.index(CLASSIFIER.items[-4]), list(CLASSIFIER.items[-4])
    alone, batch = (
        post("/predict", inputs=row),
        post("/predict", inputs=[["a"], row], raw_scores=True),
    )
    assert alone[0]["label"] == CLASSIFIER.labels[CLASSIFIER.scores[pair].argmax()]
    close([x["score"] for x in alone], sorted(CLASSIFIER.scores[pair], reverse=True))
    close([x["score"] for x in batch[1]], sorted(CLASSIFIER.logits[pair], reverse=True))
    ranks = post("/rerank", query=QUERY, texts=DOCUMENTS, raw_scores=True, return_text=True)
    close([x["score"] for x in ranks], sorted(logits(), reverse=True))
    assert [x["text"] for x in ranks] == [DOCUMENTS[x["index"]] for x in ranks]

    (tokens,) = post("/tokenize", inputs="中 the")
    assert [(x["text"], x["start"], x["stop"]) for x in tokens] == [
        ("[CLS]", None, None), ("中", 0, 3), ("the", 4, 7), ("[SEP]", None, None),
    ]  # fmt: skip
    assert post("/decode", ids=[x["id"] for x in tokens]) == ["中 the"]
    info = server.call("/info")[1]
    assert (info["model_id"], info["max_client_batch_size"]) == ("bert", 2048)
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert [
        server.call(path, key=None)[0] for path in ("/health", "/metrics", "/docs", "/info")
    ] == [200, 200, 200, 401]


def test_token_ids_get_the_prompt_as_in_tei():
    model = rt.load(MODELS / "sentence-prompts", precision="f32")
    ids = rt.load(BERT.model).tokenize("the cat")
    with TestClient(create_app([model])) as client:
        text, tokens = client.post("/embed", json={"inputs": ["the cat", ids]}).json()
    assert tokens == text


def test_the_other_tasks_give_what_python_does(server):
    tagger, reader, filler = (rt.load(path, precision="f32") for path in SERVED[3:])
    texts = ["the cat sat on the mat. " * 40, "", "a film"]
    assert server.call("/tag", {"inputs": texts})[1] == [
        list(map(vars, x)) for x in tagger.tag(texts)
    ]
    asked = {"question": "was it good?", "context": texts[0]}
    assert server.call("/answer", asked)[1] == vars(reader.answer(**asked))
    fillings = server.call("/fill-mask", {"inputs": "the [MASK]", "top_k": 2})[1]
    assert fillings == [list(map(vars, filler.fill_mask("the [MASK]", 2)[0]))]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/embed", {"inputs": []}, 400, "no inputs"),
        ("/embed", {"inputs": ["a", ""]}, 400, "item 1 is empty"),
        ("/embed", {"inputs": ["a", None]}, 422, "inputs.1"),
        ("/embed", {"inputs": "a\ud800"}, 422, "inputs"),
        ("/embed", {"inputs": [5, 999]}, 422, "from 0 to 92"),
        ("/embed", {"inputs": ["a"] * 2049}, 422, "limit, 2,048"),
        ("/embed", {"inputs": "a " * 99, "truncate": False}, 422, "more than 48 tokens"),
        ("/embed", {"inputs": "a", "dimensions": 0}, 422, "from 1 to 32"),
        ("/embed", {"inputs": "a", "prompt_name": "x"}, 422, "no prompt named"),
        ("/embed", b"{", 422, "not JSON"),
        ("/embed", b"[" * 100_000, 422, "parsing"),
        ("/predict", {"inputs": "a", "model": "bert"}, 424, "bert has no head"),
        ("/fill-mask", {"inputs": ["[MASK]", "a"]}, 422, "item 1: it has no mask"),
        ("/v1/embeddings", {}, 400, "input: Field required"),
        ("/v1/rerank", {"query": "a", "documents": [{"text": 3}]}, 400, "document 0"),
        ("/embed", b'{"inputs": [%s[1]]}' % (b"[1]," * 10**6), 422, "values"),
        ("/answer", {"question": ["a"] * 2000, "context": "a " * 9999}, 422, "split the work"),
        ("/nowhere", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_name_the_cause(server, path, body, status, cause):
    found, reply = server.call(path, body)
    assert (found, cause in str(reply), str(MODELS) in str(reply)) == (status, True, False), reply


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += [
        "--checks",
        "not_a_server_error",
        "-H",
        f"Authorization: Bearer {KEY}",
        "--seed",
        "1",
    ]
    command += [
        "--max-examples",
        os.environ.get("GRAPHRT_TEST_REQUESTS", "10"),
        "--phases",
        "fuzzing",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_sharing_limits_and_stopping(tmp_path):
    name = "embeddings.word_embeddings.weight"
    table = load_file(MODELS / "bert" / "model.safetensors")[name]
    table[4] = np.nan  # Of [MASK].
    folder = with_weights(MODELS / "bert", tmp_path / "model", {name: table})
    limits = [
        "--max-client-batch-size",
        50_000,
        "--max-concurrent-requests",
        20,
        "--precision",
        "f32",
    ]
    large = json.dumps({"inputs": [BERT.texts[-1]] * 50_000}).encode()

    def begin(body, length=None):
        return connect(server, request("/embed", body, length))

    with serving("-m", folder, *limits) as server, ThreadPoolExecutor(16) as pool:
        with begin(large):
            wait_until(lambda: metric(server, "te_queue_size"))
            texts = [BERT.texts[n % 2 * 2] if n % 4 else "[MASK]" for n in range(32)]
            replies = list(pool.map(lambda text: server.call("/embed", {"inputs": text}), texts))
            assert metric(server, "te_queue_size") == 50_000  # They did not wait for it.
        for text, (status, reply) in zip(texts, replies, strict=True):
            if text == "[MASK]":
                assert status == 424 and "NaN" in reply["error"]
            else:
                close(reply[0], unit(BERT.embeddings[BERT.texts.index(text)]))
        wait_until(lambda: not metric(server, "te_queue_size"))
        assert metric(server, "te_batch_next_size_sum") < 45_000  # The rest was dropped.
        assert metric(server, "te_batch_next_size_sum") > 3 * metric(
            server, "te_batch_next_size_count"
        )

        with begin(b"", 2**30) as link:
            assert link.recv(99).startswith(b"HTTP/1.1 413")
        slow = [begin(b"{", 99) for _ in range(20)]
        wait_until(lambda: server.call("/embed", {"inputs": "a"})[0] == 429)
        assert server.call("/health")[0] == 200
        for link in slow:
            link.close()

        wait_until(lambda: server.call("/embed", {"inputs": "a"})[0] == 200)
        accepted = pool.submit(server.call, "/embed", {"inputs": [BERT.texts[-1]] * 4000})
        wait_until(lambda: metric(server, "te_queue_size"))
        server.process.send_signal(signal.SIGTERM)
        assert (accepted.result()[0], len(accepted.result()[1])) == (200, 4000)
        assert (server.process.wait(30), server.process.stderr.read()) == (0, "")


def test_what_would_be_unsafe_or_useless_is_refused_at_once(run):
    assert "API key" in run("serve", "-m", "not/loaded", "--api-key", "")[2]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "cannot listen" in run("serve", "-m", "not/loaded", "--port", taken.getsockname()[1])[2]
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "path", "body"),
    [
        (Tokenizer, "encode", "/embed", {"inputs": ["a"] * 99}),
        (Speller, "add", "/v1/completions", {"prompt": "a"}),
    ],
)
def test_a_panic_fails_only_its_request(monkeypatch, caplog, owner, method, path, body):
    def panic(*_):
        raise BaseException("the user's text")

    with client_of(EVERY_TASK[0], EVERY_TASK[-1]) as client:
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, panic)
            assert [client.post(path, json=body).status_code for _ in range(3)] == [500] * 3
        assert client.post(path, json=body).status_code == 200
    assert "BaseException, at" in caplog.text and "BaseException: " not in caplog.text


@pytest.mark.slow
def test_chat_clients_send_nothing_that_is_refused():
    import openai
    from huggingface_hub import InferenceClient
    from langchain_openai import ChatOpenAI, OpenAI

    model = rt.load(EVERY_TASK[-1], precision="f32")
    asked, wanted = [{"role": "user", "content": "the cat"}], model.chat("the cat", 5, 0)
    with serving("-m", EVERY_TASK[-1], "--precision", "f32") as server:
        place = {"base_url": f"{server.url}/v1", "api_key": "none"}
        options = {"model": "llama", "max_tokens": 5, "temperature": 0}
        chat = ChatOpenAI(**place, **options, stream_usage=True)
        assert chat.invoke("the cat").content == wanted
        assert "".join(each.content for each in chat.stream("the cat")) == wanted
        assert OpenAI(**place, **options).invoke("the cat") == model.generate("the cat", 5, 0)
        reply = InferenceClient(**place).chat_completion(asked, **options)
        assert reply.choices[0].message.content == wanted

        again = model.chat([*asked, {"role": "assistant", "content": wanted}, *asked], 5, 0)
        completions = openai.OpenAI(**place).chat.completions
        with completions.stream(messages=asked, **options) as stream:
            said = stream.until_done().current_completion_snapshot.choices[0].message
        for message in (said, said.model_dump(), reply.choices[0].message):
            found = completions.create(messages=[*asked, message, *asked], **options)
            assert found.choices[0].message.content == again
