"""Builder files, users' own ops, named tensors, and the errors that each can give."""

import json
import shutil

import numpy as np
import pytest
from fixtures import MODELS, reference

import graphrt as rt
from graphrt import ops

OPENING = """\
import graphrt as rt
from graphrt import blocks, ops
from graphrt.models.bert import bert
@rt.architecture("variant")
def variant(cfg, w, text):
    x = w.embeddings.word_embeddings.weight[text.ids]
"""


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(MODELS / "bert-classifier", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    changes = {"model_type": "variant", "tokenizer_class": "BertTokenizer"}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def load(folder, body):
    (folder.parent / "mine.py").write_text(f"{OPENING}    {body}\n")
    return rt.load(folder, builder=folder.parent / "mine.py", precision="f32")


@pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning")
def test_a_variant_gets_every_task_and_is_for_that_load_alone(folder):
    model, wanted = load(folder, "return bert(cfg, w, text)"), reference("bert-classifier")
    np.testing.assert_allclose(model.embed(wanted.texts), wanted.embeddings, atol=2e-5)
    scores = [list(result.scores.values()) for result in model.classify(wanted.items)]
    np.testing.assert_allclose(scores, wanted.scores, atol=2e-5)
    with pytest.raises(rt.ModelError, match="the builder file defines variant"):
        rt.load(MODELS / "bert", builder=folder.parent / "mine.py")


def test_code_in_a_models_folder_is_never_run(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "sly",
        "auto_map": {"AutoModel": "modeling.Sly"},
        "builder": "builder.py",
    }
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("builder.py", "modeling.py", "sly.py", "__init__.py"):
        (folder / name).write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with pytest.raises(rt.ModelError, match=r"no builder.*--builder"):
        rt.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "return ops.mul_mat(w.classifier.weight[:, 1:], x)",
            r"mul_mat\(f32\[3, 39\], f32\[n, 40\]\)",
        ),
        ("return ops.sum(x, axis=5)", r"sum\(f32\[n, 40\]\).*no axis 5"),
        ("return x[:, 40]", r"view\(f32\[n, 40\]\).*out of range"),
        ("return blocks.attention(x, x, x, 7)", r"split_heads\(f32\[n, 40\]\).*7 attention heads"),
        (
            "return blocks.linear(x, w.encoder.layer[0].output.dense)",
            r"linear.*has shape \[40, 70\]",
        ),
        ("return blocks.linear(x, w.pooler.dens)", r"no tensor pooler.dens.weight.*pooler.dense.w"),
        ("return x * w.embeddings.scale", "mul.*'embeddings.scale', which is no tensor"),
        ("return [blocks.linear(x, each) for each in w.layers]", "no tensor layers.0"),
        ("return x * cfg.gain", "does not set gain"),
        ("return w.embeddings.wieght[text.ids]", "no tensor embeddings.wieght"),
        ("text.maxlength = 3", "AttributeError"),
        ("return blocks.attention(x, x, x, 1, bias=blocks.alibi(4))", "of the scores of"),
        ("return x.T", "AttributeError"),
        ("return x.named('a') * 2 + (-x).named('a')", "two tensors are named 'a'"),
        ("return x[0]", r"must return f32\[n, width\], not f32\[40\]"),
    ],
)
def test_errors_name_the_builders_line(folder, body, message):
    with pytest.raises(rt.Error, match=message) as caught:
        load(folder, body)
    assert "mine.py:7" in str(caught.value)


def test_a_file_that_is_not_python_is_named(folder):
    with pytest.raises(rt.GraphError, match=r"SyntaxError.*mine.py, line 7"):
        load(folder, "return (")
    with pytest.raises(rt.InputError, match=r"no file absent\.py"):
        rt.load(folder, builder="absent.py")


def test_intermediates_are_the_models_own():
    wanted = reference("bert")
    model = rt.load(wanted.model, precision="f32")
    results = model.intermediates(wanted.texts[:3], ["layer.*.output", "attention.1.weights"])
    for found, hidden in zip(results, wanted.hidden, strict=False):
        assert list(found) == ["layer.0.output", "layer.1.output", "attention.1.weights"]
        np.testing.assert_allclose(found["layer.1.output"], hidden, atol=2e-5)
    np.testing.assert_allclose(results[0]["layer.0.output"], wanted.first_layer, atol=2e-5)
    np.testing.assert_allclose(results[0]["attention.1.weights"], wanted.last_attention, atol=2e-5)
    with pytest.raises(rt.GraphError, match=r"'layer.2.output'.*layer.\*.output"):
        model.intermediates("a", "layer.2.output")


def faulty(kind, **members):
    g = rt.Graph()
    members = {"reference": lambda self, x: x, "emit": lambda self, k, x: x} | members
    members = {name: member for name, member in members.items() if member}
    g.output("y", rt.op("faulty")(type("Faulty", (kind,), members))()(g.input("x", ("n", 5))))
    return g


@pytest.mark.parametrize(
    ("kind", "members", "message"),
    [
        (rt.Elementwise, {"emit": None}, "no `emit` method"),
        (rt.Elementwise, {"emit": lambda self, k, x: x if x > 0 else 0}, r"py:\d+: .*k\.select"),
        (rt.Elementwise, {"emit": lambda self, k, x: x > 0}, "expected f32 but got bool"),
        (rt.Elementwise, {"emit": lambda self, k, x: None}, "NoneType"),
        (rt.Elementwise, {"emit": lambda self, k, x: x.to("i32") * 0.5}, "0.5 is not an i32"),
        (rt.RowOp, {"emit": lambda self, k, x: x.map(lambda v: x.sum())}, "inside `map`"),
        (rt.RowOp, {"emit": lambda self, k, x: x.map(lambda v: v - x[-1])}, "element -1"),
        (rt.RowOp, {"emit": lambda self, k, x: sum(x)}, "not iterable"),
        (rt.RowOp, {"emit": lambda self, k, x: x.sum()}, r"does not make f32\[n, 5\]"),
        (rt.RowOp, {"infer": lambda self, x: rt.Type(("n", 2), "f32")}, r"not make f32\[n, 2\]"),
    ],
)
def test_a_faulty_lowering_is_refused_before_it_can_run(kind, members, message):
    with pytest.raises(rt.GraphError, match=f"emit of faulty, used at .*{message}"):
        rt.compile(faulty(kind, **members))


def test_other_faults_in_an_op():
    with pytest.raises(rt.GraphError, match=r"reference of faulty.* gave \[5\]"):
        rt.interpret(faulty(rt.Elementwise, reference=lambda self, x: x[0]), x=np.ones((2, 5)))
    with pytest.raises(rt.GraphError, match="graphrt has an op called 'gelu'"):
        rt.op("gelu")
    with pytest.raises(rt.GraphError, match=r"needs @rt\.op"):
        type("Bare", (rt.Elementwise,), {})()

    @rt.op("tabled")
    class Tabled(rt.Elementwise):
        table: np.ndarray

    with pytest.raises(rt.GraphError, match="pass arrays as operands"):
        Tabled(np.ones(3))


def test_names_and_own_ops_survive_saving(tmp_path):
    @rt.op("times")
    class Times(rt.Elementwise):
        by: float

        def emit(self, k, x):
            return x * self.by

    g = rt.Graph()
    x = g.input("x", ("n", 3))
    for by in (2, 3):
        x = Times(by)(x).named("times.#")
    g.output("y", ops.relu(x))
    g.save(tmp_path / "g.msgpack")
    assert __file__.encode() not in (tmp_path / "g.msgpack").read_bytes()
    results = rt.compile(rt.Graph.load(tmp_path / "g.msgpack").tap("times.*")).run(x=[[1, -1, 2]])
    assert {name: x.tolist() for name, x in results.items()} == {
        "times.0": [[2, -2, 4]],
        "times.1": [[6, -6, 12]],
    }


def test_two_ops_of_one_name_are_refused():
    g = rt.Graph()
    a, b = (rt.op("twin")(type("Twin", (rt.Elementwise,), {}))() for _ in range(2))
    with pytest.raises(rt.GraphError, match="two op classes are called 'twin'"):
        g.output("y", a(b(g.input("x", ["n"]))))


def test_a_file_that_defines_nothing_does_not_fall_back_to_a_stock_model(tmp_path):
    (tmp_path / "forgot.py").write_text("def variant(cfg, w, text): ...")
    with pytest.raises(rt.ModelError, match="the builder file defines"):
        rt.load(MODELS / "bert", builder=tmp_path / "forgot.py")


def test_nan_is_traced_to_its_first_node(folder):
    model = load(folder, "return blocks.attention(x, x, x, 2, visible=blocks.distances() < 0)")
    with pytest.raises(rt.ModelError, match="graphrt check"):
        model.embed("the cat")
    assert rt.inspect(model, "embed").check("the cat").first.node.op.name == "soft_max"
