"""Sampling, streaming, chat and long texts, on a tiny Llama."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from fixtures import MODELS
from fixtures.changes import copy_with_changes
from servers import serving
from tokenizers import Tokenizer, decoders, models

import graphrt as rt
from graphrt.formats.generation import INERT, NEUTRAL, GenerationSettings
from graphrt.serve.limits import MOST_SESSIONS
from graphrt.serve.stepper import Stepper
from graphrt.tasks.generation.sampling import Sampler
from graphrt.tasks.generation.session import Session
from graphrt.tasks.generation.spelling import Speller
from graphrt.tasks.generation.template import render

pytestmark = pytest.mark.xdist_group("generation")
LLAMA = Path(__file__).parent / "fixtures" / "decoders" / "llama"
RECORDED = json.loads((LLAMA.parent / "generation.json").read_bytes())
PROMPT, TURNS = "the cat sat on", ["was it good?", "and the film?"]


@pytest.fixture(scope="module")
def model():
    return rt.load(LLAMA, precision="f32")


def surprise(model, ids):
    """Of the last id after the others, by the interpreter."""
    logits = np.float64(rt.interpret(model.graph, ids=ids[:-1])["next"])
    return np.log(np.exp(logits).sum()) - logits[ids[-1]]


@pytest.mark.parametrize(
    ("usual", "options", "wanted"),
    [
        ({}, (None, None), [0, 1, 0, 0]),
        ({"do_sample": True}, (None, None), [0.15, 0.5, 0.05, 0.3]),
        ({"do_sample": True}, (0, None), [0, 1, 0, 0]),
        ({}, (0.5, None), np.square([0.15, 0.5, 0.05, 0.3]) / 0.365),
        ({}, (None, 0.7), [0, 0.625, 0, 0.375]),
        ({}, (1, 0), [0, 1, 0, 0]),
        ({"top_k": 3}, (1, None), np.array([0.15, 0.5, 0, 0.3]) / 0.95),
        ({"repetition_penalty": 2.0}, (None, None), [0, 0, 0, 1]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(usual, options, wanted):
    sampler = Sampler(GenerationSettings(**usual), *options, seed=0)
    drawn = [sampler.choose(np.log(np.float32([0.15, 0.5, 0.05, 0.3])), [1]) for _ in range(3000)]
    shares = np.bincount(drawn, minlength=4) / 3000
    np.testing.assert_allclose(shares, wanted, atol=0.03)
    assert ((shares == 0) == (np.array(wanted) == 0)).all()


@pytest.mark.parametrize("case", RECORDED["cuts"], ids=lambda case: " ".join(case["settings"]))
def test_sampling_keeps_the_tokens_that_transformers_does(model, case):
    sampler = model.generator.complete([0], seed=0, generation_config=case["settings"]).sampler
    drawn = [sampler.choose(np.float32(RECORDED["logits"]), [0]) for _ in range(1500)]
    shares = np.bincount(drawn, minlength=8) / 1500
    np.testing.assert_allclose(shares, case["shares"], atol=0.04)
    assert ((shares == 0) == (np.array(case["shares"]) == 0)).all()


def tokens_of(model, prompt=PROMPT, **options):
    completion = model.generator.complete(prompt, default_tokens=16, **options)
    "".join(completion.pieces)
    return completion.tokens


def configured(folder, settings, source=LLAMA, file="generation_config.json"):
    changes = {"generation_config.json": None} | {file: settings}
    return rt.load(copy_with_changes(source, folder, changes), precision="f32")


@pytest.mark.parametrize("name", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
def test_generation_settings_give_the_tokens_that_transformers_does(name, tmp_path):
    plain = rt.load(LLAMA.parent / name, precision="f32")
    for number, case in enumerate(x for x in RECORDED["texts"] if x["model"] == name):
        file = ("generation_config.json", "config.json")[number % 2]
        own = configured(tmp_path / str(number), case["settings"], LLAMA.parent / name, file)
        settings = own.blueprint.usage.generation
        # With the programs that are already loaded.
        own = SimpleNamespace(generator=type(plain.generator)(plain.tasks, settings))
        assert tokens_of(own, case["prompt"]) == case["tokens"], case
        found = tokens_of(plain, case["prompt"], generation_config=case["settings"])
        assert found == case["tokens"], case


def test_every_setting_of_transformers_is_accounted_for():
    known = {*vars(GenerationSettings()), *NEUTRAL, *INERT} - {"chat_template", "others"}
    assert known == set(RECORDED["fields"])


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"penalty_alpha": 0.6},
        {"guidance_scale": 1.5},
        {"token_healing": True},
        {"max_time": 0.1},
        {"dola_layers": "high"},
        {"force_words_ids": [[5]]},
        {"watermarking_config": {"bias": 2.5}},
        {"exponential_decay_length_penalty": [2, 1.5]},
        {"bad_words_ids": [[320]]},
        {"min_p": "high"},
        {"repetition_penalty": 0},
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused_until_overridden(model, tmp_path, setting):
    (name,), own = setting, configured(tmp_path / "model", setting)
    with pytest.raises(rt.ModelError, match=f"sets {name} to") as raised:
        own.generate(PROMPT)
    remedy = json.loads(str(raised.value).split("give ")[1].split(" as ")[0])
    assert tokens_of(own, generation_config=remedy) == tokens_of(model)
    with pytest.raises(rt.InputError, match=f"sets {name} to"):
        tokens_of(model, generation_config=setting)


def test_defaults_in_an_old_config_and_unknown_keys_change_nothing(model, tmp_path):
    old = {"max_length": 20, "min_length": 0, "num_beams": 1, "typical_p": 1.0, "top_h": 0.4}
    old |= {"length_penalty": 2.0, "bad_words_ids": None, "presence_penalty": 2, "others": 3}
    own = configured(tmp_path / "model", old, file="config.json")
    assert tokens_of(own) == tokens_of(model)


@pytest.mark.slow
def test_settings_survive_converting_and_scoring_needs_none(model, tmp_path):
    changes = {"generation_config.json": {"num_beams": 2, "bad_words_ids": [[108, 106]]}}
    rt.convert(copy_with_changes(LLAMA, tmp_path / "model", changes), tmp_path / "m.grt", "f32")
    own = rt.load(tmp_path / "m.grt", precision="f32")
    assert own.perplexity(PROMPT) == pytest.approx(model.perplexity(PROMPT))
    with pytest.raises(rt.ModelError, match="num_beams"):
        own.chat("hello")
    wanted = tokens_of(model, generation_config={"bad_words_ids": [[108, 106]]})
    assert tokens_of(own, generation_config={"num_beams": 1}) == wanted != tokens_of(model)


def test_limits_on_length(model, tmp_path):
    own = configured(tmp_path / "model", {"max_length": 30})
    assert len(tokens_of(own, [5] * 4)) == 16 and len(tokens_of(own, [5] * 27)) == 3
    assert len(tokens_of(own, [5] * 40, max_tokens=2)) == 2
    with pytest.raises(rt.InputError, match="give max_tokens"):
        tokens_of(own, [5] * 40)
    assert len(tokens_of(own, generation_config={"max_new_tokens": 40})) == 40
    assert tokens_of(model, generation_config={"suppress_tokens": np.arange(320)}) == []


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        ("<s>", "the cat"),
        ("t<s> s", "the ca"),
        ("<s> sat", "the cat"),
        ("cat sat", "the "),
        ("at</s>", "the cat s"),
        ("t<s>x", "the cat sat"),
    ],
)
def test_a_stop_string_may_hold_special_tokens(model, stop, wanted):
    ids = model.blueprint.pipeline.backend.encode(
        "the cat<s> sat</s>", add_special_tokens=False
    ).ids
    script = [[[319, *ids[: n + 1]], 99.0] for n in range(len(ids))]
    completion = model.generator.complete(
        [319], stop=stop, generation_config={"sequence_bias": script}
    )
    assert "".join(completion.pieces) == wanted


def test_a_template_sees_every_token_that_the_checkpoint_names(model, tmp_path):
    changes = {
        "tokenizer_config.json": {"eot_token": "</s>"},
        "chat_template.jinja": "{{ messages[0].content }}{{ eot_token }}",
    }
    own = rt.load(copy_with_changes(LLAMA, tmp_path / "model", changes), precision="f32")
    assert own.generator.complete("a", chat=True).waiting == model.tokenize("a</s>")[1:]


def test_all_of_a_message_reaches_the_template():
    template = "{% for m in messages %}{{ m.name }}:{{ m.content }}{{ m.tool_calls }};{% endfor %}"
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "user", "name": "Ann", "content": parts},
        {"role": "assistant", "content": None},
        {"role": "assistant", "tool_calls": [1]},
    ]
    assert render(template, messages, {}) == "Ann:ab;:;:None[1];"


def test_a_seed_repeats_on_any_thread(model):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: model.generate(PROMPT, 30, 1.0, seed=seed), [1, 2] * 4))
    assert texts == texts[:2] * 4 and texts[0] != texts[1]


@pytest.mark.parametrize(
    ("stops", "wanted"),
    [
        ([], "the 😀 café, 中文 cat"),
        (["é, 中x"], "the 😀 café, 中文 cat"),
        (["文 c", "é, 中文 d", "at"], "the 😀 café, 中"),
    ],
)
def test_characters_come_whole_and_stop_strings_never(model, stops, wanted):
    speller = Speller(model.blueprint.pipeline, [], stops)
    pieces = [
        speller.add(n) for n in model.tokenize("the 😀 café, 中文 cat") if not speller.stopped
    ]
    assert "".join([*pieces, speller.finish()]) == wanted and "😀" in pieces


def test_streams_stop_and_end(model):
    whole = model.generate(PROMPT, 40)
    assert "".join(model.stream(PROMPT, 40)) == whole
    assert model.generate(PROMPT, 40, stop=whole[9:12]) == whole[: whole.index(whole[9:12])]
    completion = model.generator.complete(PROMPT, 40)
    assert "".join(completion.pieces) == whole
    generator = model.generator
    ending = type(generator)(model.tasks, GenerationSettings((completion.tokens[3],))).complete(
        PROMPT
    )
    assert whole.startswith("".join(ending.pieces).rstrip("\ufffd")) and ending.reason == "stop"
    assert len(ending.tokens) == completion.tokens.index(completion.tokens[3]) + 1


def test_a_chat_reads_only_what_is_new(model, monkeypatch):
    fed, feed = [], Session.feed
    monkeypatch.setattr(
        Session, "feed", lambda s, program, ids: fed.append(len(ids)) or feed(s, program, ids)
    )
    messages = [{"role": "system", "content": "the film " * 50}]
    for turn in TURNS:
        messages.append({"role": "user", "content": turn})
        text = "".join(f"{x['role']}: {x['content']}</s>" for x in messages) + "assistant: "
        wanted, fed[:] = model.generate(text, 6), []
        messages.append({"role": "assistant", "content": model.chat(messages, 6)})
        assert messages[-1]["content"] == wanted
    assert sum(fed) < 70 < len(model.tokenize(text)) / 2


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ messages.clear() }}",
        "{% if %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='ab') %}{% for a in range(40) %}{% set n.s = n.s ~ n.s %}"
        "{% endfor %}",
    ],
)
def test_a_template_cannot_leave_its_sandbox(template):
    with pytest.raises(rt.ModelError, match="chat template failed"):
        render(template, "hello", {})


def test_past_the_context(model):
    short, ids = rt.load(LLAMA, precision="f32", max_length=20), list(range(3, 53))
    with pytest.warns(rt.ContextWarning, match="20 tokens"):
        assert short.generate(ids[:15], 99) == model.generate(ids[:15], 6)
    completion = short.generator.complete(ids[:15], 40, sinks=True)
    "".join(completion.pieces)
    text = ids[:15] + completion.tokens
    assert len(text) == 55 and text[21] == model.logits(text[:4] + text[13:21])[-1].argmax()

    windows = [ids[: n + 2] for n in range(20)]
    plain = windows + [ids[:1] + ids[20 + (n - 20) // 19 * 19 : n + 2] for n in range(20, 49)]
    sunk = windows + [ids[:4] + ids[12 + (n - 20) // 8 * 8 : n + 2] for n in range(20, 49)]
    for sinks, seen in ((False, plain), (True, sunk)):
        wanted = np.exp(np.mean([surprise(model, each) for each in seen]))
        assert short.perplexity(ids, sinks=sinks) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.stream("a " * 700), "context is 640 tokens"),
        (lambda m: m.stream("a" * 10**7), "10,000,000 characters"),
        (lambda m: m.stream([5, 320]), "from 0 to 319"),
        (lambda m: m.stream(None), "prompt"),
        (lambda m: m.stream("a", temperature=-1), "temperature"),
        (lambda m: m.stream("a", top_p=float("nan")), "top_p"),
        (lambda m: m.stream("a", stop=[""]), "none empty"),
        (lambda m: m.stream("a", max_tokens=0), "max_tokens"),
        (lambda m: m.chat([{"role": "user"}]), "content of message 0"),
        (lambda m: m.chat([{"role": "tool", "content": ""}]), "no tools"),
        (lambda m: m.chat([{"role": "user", "content": None}]), "content of message 0"),
        (lambda m: m.chat([{"role": "user", "content": [{"type": "image"}]}]), "only text"),
        (lambda m: m.chat([{"role": "assistant", "tool_calls": [{}]}]), "never reads"),
        (lambda m: m.chat("a", generation_config={"beams": 1}), "no setting 'beams'"),
        (lambda m: m.chat("a", generation_config="{}"), "must be a dict"),
        (lambda m: m.perplexity(""), "two tokens"),
        (lambda m: m.logits([1], source=[1]), "takes no source"),
        (lambda m: m.embed("a"), "is a decoder"),
        (lambda m: rt.load(MODELS / "bert").generate("a"), "is an encoder"),
    ],
)
def test_what_cannot_be_done_is_named(model, call, message):
    with pytest.raises(rt.Error, match=message):
        call(model)


@pytest.mark.filterwarnings("ignore::graphrt.ContextWarning")
def test_many_prompts_give_what_each_does_alone(model):
    prompts = [f"the cat {n} " * (n % 4 + 1) for n in range(30)]
    options = {"max_tokens": 9, "temperature": 1, "seed": 3, "stop": "e"}
    wanted = [model.generate(prompt, **options) for prompt in prompts]
    assert model.generate(iter(prompts), **options) == wanted and len({*map(len, wanted)}) > 2
    assert model.generate(prompts, **options | {"stop": iter("e")}) == wanted
    assert model.generate([model.tokenize(prompts[0])], **options) == wanted[:1]
    with pytest.raises(rt.InputError, match="item 1"):
        model.generate(["a", "a " * 9999])


def test_a_reader_that_stalls_holds_up_nobody(model):
    async def read(steps):
        return [(number, piece) async for number, piece, _ in steps]

    async def main():
        stepper, begin = Stepper(), model.generator.complete
        stalled = [stepper.steps([begin("a", 3), begin("b", 3)]) for _ in range(MOST_SESSIONS + 1)]
        for steps in stalled:
            await anext(steps)
        return await asyncio.wait_for(read(stepper.steps([begin(x, 5) for x in "abc"])), 60)

    found = asyncio.run(main())
    assert [number for number, _ in found] != sorted(number for number, _ in found)
    texts = ["".join(piece for number, piece in found if number == n) for n in range(3)]
    assert texts == [model.generate(x, 5) for x in "abc"]


def test_the_commands(model, run):
    def results(*arguments, stdin=b""):
        status, out, error = run(
            *arguments, "-m", LLAMA, "--precision", "f32", "--json", stdin=stdin
        )
        assert status == 0, error
        return [json.loads(line) for line in out.split("\n")[:-1]]

    assert results("generate", "-n", 9, stdin=b"the cat\r\nsat")[0]["completion"] == model.generate(
        "the cat\nsat", 9
    )
    first, second = (
        each["completion"] for each in results("chat", "-n", 5, stdin="\n".join(TURNS).encode())
    )
    said = zip(["user", "assistant", "user"], [TURNS[0], first, TURNS[1]], strict=True)
    assert second == model.chat([{"role": role, "content": text} for role, text in said], 5)
    assert results("perplexity", "-p", PROMPT)[0]["perplexity"] == pytest.approx(
        model.perplexity(PROMPT)
    )
    (found,) = results("passkey", "--seed", 1)
    assert 500 < found["prompt_tokens"] < 640 and not found["found"]
    assert results("info")[0]["cache_per_token"] == 2 * 2 * 2 * 16 * 4


def test_a_table_keeps_its_columns_and_a_bad_row_is_named(model, run, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n7,the cat\n8,\n")
    assert "line 3 of" in run("perplexity", "-m", LLAMA, "--precision", "f32", "-f", "in.csv")[2]
    (tmp_path / "in.csv").write_text("id,text\n7,the cat\n")
    run("generate", "-m", LLAMA, "--precision", "f32", "-f", "in.csv", "-n", 3, "-o", "out.jsonl")
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["id"], row["completion"]) == ("7", model.generate("the cat", 3))


def test_a_reply_may_begin_in_bytes_after_a_prompt_that_ends_in_them():
    backend = Tokenizer(models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    speller = Speller(SimpleNamespace(backend=backend), list("a😀".encode()), [])
    assert "".join(map(speller.add, "\n😀".encode())) == "\n😀"


def test_templates_see_what_transformers_shows_them():
    template = "{{ tools is none }}{% generation %}{{ messages[0].content }}{% endgeneration %}"
    assert render(template, "!", {}) == "True!"


def test_the_openai_client(model):
    import openai

    with serving("-m", LLAMA, "--precision", "f32") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        asked = {"model": "llama", "max_tokens": 20, "temperature": 0.9, "seed": 3}
        reply = client.completions.create(prompt=[PROMPT, "a"], **asked)
        wanted = [model.generate(prompt, 20, 0.9, seed=3) for prompt in (PROMPT, "a")]
        assert [(x.text, x.finish_reason) for x in reply.choices] == [(x, "length") for x in wanted]
        chunks = client.completions.create(prompt=PROMPT, stream=True, **asked)
        assert "".join(chunk.choices[0].text for chunk in chunks) == wanted[0]

        def ask(prompt):
            return client.completions.create(prompt=prompt, **asked).choices[0].text

        prompts = ["a cat " * n for n in range(1, 13)]
        with ThreadPoolExecutor(len(prompts)) as pool:
            assert [*pool.map(ask, prompts)] == [
                model.generate(x, 20, 0.9, seed=3) for x in prompts
            ]

        ids = model.tokenize(PROMPT)
        for prompt in (ids, [ids]):
            assert client.completions.create(prompt=prompt, **asked).choices[0].text == wanted[0]

        asked["messages"] = [{"role": "user", "content": [{"type": "text", "text": TURNS[0]}]}]
        wanted = model.chat(TURNS[0], 20, 0.9, seed=3)
        assert client.chat.completions.create(**asked).choices[0].message.content == wanted
        *chunks, last = client.chat.completions.create(
            stream=True, stream_options={"include_usage": True}, **asked
        )
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted
        assert [x.choices[0].delta.role for x in chunks[:2]] == ["assistant", None]
        assert (last.usage.completion_tokens, chunks[-1].choices[0].finish_reason) == (20, "length")
        for options in (
            {"n": 2},
            {"functions": [{"name": "f"}]},
            {"tool_choice": "required"},
            {"top_logprobs": 2},
            {"modalities": ["text", "audio"]},
            {"web_search_options": {}},
            {"messages": [{"role": "assistant", "content": "a", "tool_calls": [{"id": "f"}]}]},
            {"top_p": 3},
            {"messages": [{"role": "user", "content": "a " * 999}]},
        ):
            with pytest.raises(openai.BadRequestError):
                client.chat.completions.create(**asked | options)


@pytest.mark.parametrize("stop", ["<", "s>", "t<s"])
def test_a_fragment_of_a_special_token_stops_nothing(model, stop):
    speller = Speller(pipeline := model.blueprint.pipeline, [], [stop])
    ids = pipeline.backend.encode("the cat<s> on", add_special_tokens=False).ids
    assert "".join(map(speller.add, ids)) + speller.finish() == "the cat on"
