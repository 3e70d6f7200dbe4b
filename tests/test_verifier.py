"""Nothing reaches native code unless its sizes, offsets and arrays have been shown to fit."""

import dataclasses
import math
import pickle
import struct
import sys
import threading
import zlib
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import tokenizers
from fixtures import MODELS
from mutations import MEMO_LAUGHS

import graphrt as rt
from graphrt import ops
from graphrt.errors import NoMemoryError
from graphrt.formats.mapped import MappedFile, Place
from graphrt.formats.tokenizer_faults import check_backend, check_source
from graphrt.formats.unpickling import unpickle
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import as_dim
from graphrt.graph.sources import Constant
from graphrt.ops.numbers import Literal
from graphrt.runtime import memory
from graphrt.runtime.compiler import make_plan, run_accepted
from graphrt.runtime.executable import Executable
from graphrt.runtime.pool import Crew
from graphrt.schedule.verify import verify
from graphrt.simd.targets import choose_target


def two_tables():
    g = rt.Graph()
    ids = g.input("ids", ["n"], "i32")
    small, large = (g.constant("t", np.ones((rows, 4))) for rows in (1, 5000))
    g.output("y", small[ids * 0] + large[ids])
    return g


@pytest.fixture(scope="module")
def program():
    return rt.compile(two_tables())


def test_a_saved_graph_cannot_choose_identities(tmp_path):
    two_tables().save(path := tmp_path / "g.msgpack")
    document = msgpack.unpackb(path.read_bytes())
    for node in document["nodes"]:
        node["attributes"] |= {"identity": "same"} if node["op"] == "constant" else {}
    path.write_bytes(msgpack.packb(document))
    with pytest.raises(rt.GraphError, match="constant has no attribute 'identity'"):
        rt.Graph.load(path)


def test_a_grt_file_cannot_choose_identities(tmp_path):
    data = (Path(__file__).parent / "fixtures/released/version-1.grt").read_bytes()
    (offset,) = struct.unpack_from("<Q", data, 16)
    header = msgpack.unpackb(data[offset:])
    for count in (1, 64):
        array = {"$array": ["f32", [count], bytes(4 * count)]}
        attributes = {"label": "c", "array": array, "dtype": "f32", "identity": "same"}
        record = {"op": "constant", "version": 1, "inputs": [], "names": [], "origin": ""}
        header["graph"]["nodes"].append(record | {"attributes": attributes})
    end = msgpack.packb(header)
    preamble = data[:12] + struct.pack("<IQQ", zlib.crc32(end), offset, len(end))
    (path := tmp_path / "model.grt").write_bytes(preamble + data[32:offset] + end)
    with pytest.raises(rt.ModelError, match="constant has no attribute 'identity'"):
        rt.load(path)


def test_different_tensors_have_different_keys():
    small, large = (Constant("t", np.ones(count, "f4"), "f32", "same")() for count in (1, 64))
    assert small.key != large.key
    assert Literal(math.inf, "f32")().key != Literal(as_dim("inf"), "f32")().key


@pytest.mark.parametrize(
    "spoil", [lambda x: x[:1], lambda x: x.astype("f2"), lambda x: np.repeat(x, 2, 1)[:, ::2]]
)
def test_an_array_must_fit_its_slot(program, spoil):
    image, shared = program.executable.image, program.executable.shared
    arrays = {key: spoil(shared[slot]) for slot, key in image.shared.items()}
    with pytest.raises(rt.GraphError, match=r"not safe to run.*slot"):
        Executable(image, program.executable.signature, arrays)


def test_code_must_fit_the_graph_that_it_is_loaded_for(program):
    g, image, shared = rt.Graph(), program.executable.image, program.executable.shared
    g.output("y", ops.cast(g.input("ids", ["n"], "i32"), "f32"))
    with pytest.raises(rt.GraphError, match=r"takes 4\*n of float32, and was given n of"):
        Executable(image, Signature.of(g), {key: shared[n] for n, key in image.shared.items()})


IDS = np.arange(3, dtype="i4")


@pytest.mark.parametrize(
    ("inputs", "resident"),
    [
        ({}, {}),
        ({"ids": IDS[:2]}, {}),
        ({"ids": IDS.astype("i2")}, {}),
        ({"ids": IDS[::-1]}, {}),
        ({}, {"ids": [memory.allocate(11)]}),
        ({"ids": IDS}, {"y": [memory.allocate(47)]}),
        ({"ids": IDS}, {"y": [memory.allocate(48)] * 3}),
    ],
)
def test_a_job_is_checked_against_its_lengths(program, inputs, resident):
    with pytest.raises(rt.InputError, match=r"'ids'|'y'"):
        program.executable.run([{"n": 1}, {"n": 2}], inputs, Crew(1), [0, 1], resident)


def test_lengths_that_would_overflow_an_address_are_refused(program):
    with pytest.raises(rt.InputError, match="more memory than can be addressed"):
        program.executable.run([{"n": 2**62}], {}, Crew(1), [0])


def layers():
    g = rt.Graph()
    y = x = g.input("x", ("n", 8))
    for number in range(4):
        y = ops.mul_mat(g.constant("w", np.full((8, 8), number + 1)), y)
    g.output("y", y[:3] + x[0])
    return g


def with_zones(plan, **changes):
    zones = [
        dataclasses.replace(zone, **{k: f(zone) for k, f in changes.items()}) for zone in plan.zones
    ]
    return dataclasses.replace(plan, zones=zones)


SPOILERS = {
    "outside its zone": lambda plan: with_zones(plan, size=lambda zone: zone.size - 1),
    "lies outside": lambda plan: with_zones(plan, extent=lambda zone: 1),
    "overlaps": lambda plan: with_zones(plan, offsets=lambda zone: dict.fromkeys(zone.offsets, 0)),
    "has no place": lambda plan: dataclasses.replace(plan, zones=[]),
    "read before": lambda plan: dataclasses.replace(plan, steps=plan.steps[::-1]),
    "is overwritten": lambda plan: dataclasses.replace(plan, steps=plan.steps * 2),
    "never written": lambda plan: dataclasses.replace(plan, steps=plan.steps[:-1]),
    "does not fit": lambda plan: dataclasses.replace(plan, tensors=plan.tensors[::-1]),
    "is not shared": lambda plan: dataclasses.replace(
        plan, shared=[*plan.shared, plan.inputs["x"]]
    ),
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_faulty_plan_is_refused(message):
    g = layers()
    g.output("all", g.outputs["y"].inputs[0].inputs[0])  # So that no rows are pruned.
    plan = make_plan(g, "f32", choose_target())
    verify(plan, Signature.of(g), [])
    with pytest.raises(rt.GraphError, match=message):
        verify(SPOILERS[message](plan), Signature.of(g), [])


def test_a_plan_keeps_its_own_views_in_range():
    lax = dataclasses.replace(Signature.of(layers()), requirements={})
    signature = verify(make_plan(layers(), "f32", choose_target()), lax, []).tightened(lax)
    assert "n-3 >= 0" in signature.unmet({"n": 2})
    assert signature.unmet({"n": 3}) is None


@pytest.mark.parametrize("shape", [(2**39, 2**23), (2**30, 2**17), (2**39,) * 9, (2**64, 1)])
@pytest.mark.parametrize("use", [ops.soft_max, ops.sum, ops.cont])
def test_sizes_beyond_any_memory_are_refused(shape, use, tmp_path):
    g = rt.Graph()
    x = ops.reshape(g.input("x", ["n"]), ["n", *[1] * len(shape)])
    g.output("y", use(ops.broadcast_to(x, ("n", *shape))))
    for attempt in (rt.compile, lambda g: rt.interpret(g, x=[1])):
        with pytest.raises(rt.GraphError, match="more elements than any memory holds"):
            attempt(g)
    if max(shape) < 2**64:
        g.save(tmp_path / "g.msgpack")
        with pytest.raises(rt.GraphError, match="more elements than any memory holds"):
            rt.compile(rt.Graph.load(tmp_path / "g.msgpack"))


def test_a_large_graph_with_no_weights_is_saved_and_loaded(tmp_path):
    g = rt.Graph()
    points = g.input("points", [8192, 3])
    g.output("nearness", ops.sum(abs(points[:, None] - points[None]), axis=(1, 2)))
    g.save(tmp_path / "g.msgpack")
    assert str(rt.Graph.load(tmp_path / "g.msgpack")) == str(g)


def test_what_would_not_fit_in_memory_is_refused_before_it_is_touched(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 2**27)
    g = rt.Graph()
    g.output("y", ops.broadcast_to(g.input("x", ["n", 1]), ["n", 2**16]))
    program = rt.compile(g)
    for batch in ([{"x": np.ones((600, 1))}], [{"x": np.ones((200, 1))}] * 3):
        with pytest.raises(rt.InputError, match=r"0\.1 GiB, more than is free"):
            program.run_batch(batch)
    assert program.run(x=[[2]])["y"].min() == 2
    g.output("folded", ops.cumsum(ops.arange(2**26)))
    with pytest.raises(rt.InputError, match="more than is free"):
        rt.compile(g)


def test_large_jobs_take_turns(monkeypatch):
    asked, events = threading.Semaphore(0), []
    monkeypatch.setattr(memory, "free_memory", lambda: asked.release() or 3 << 30)

    def second():
        with memory.claiming(2 << 30):
            events.append("second began")

    with memory.claiming(2 << 30):
        (thread := threading.Thread(target=second)).start()
        assert asked.acquire(timeout=60) and asked.acquire(timeout=60)
        events.append("first ended")
    thread.join()
    assert events == ["first ended", "second began"]


@pytest.mark.parametrize("strides", [(2**62, 4), (2**63 - 4, 4), (-8, 4), (12, 4)])
def test_strides_stay_inside_their_storage(strides, tmp_path):
    (path := tmp_path / "numbers").write_bytes(bytes(40))
    with pytest.raises(rt.ModelError, match="larger than its storage"):
        MappedFile(path).view("w", Place("f32", (5, 2), 0, 40, strides))


@pytest.mark.parametrize("key", [b"K\1" + b"\x85" * 100_000, MEMO_LAUGHS], ids=["deep", "shared"])
def test_a_pickle_cannot_have_a_huge_key_hashed(key):
    assert unpickle(b"}" + key + b"Ns.", None, None) == {}


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_plain_data_is_unpickled_as_python_does(protocol):
    row = [None, True, 1, -1, 300, 2**40, 0.5, "é", (), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), {}]
    data = {"a": row, "b": {"again": row}, "c": [[1]], "d": list(range(2000))}
    assert unpickle(pickle.dumps(data, protocol), None, None) == data


ROW_THREE = """
import graphrt as rt
from graphrt import ops
from graphrt.models.bert import bert

@rt.architecture("bert")
def shifted(cfg, w, text):
    hidden = bert(cfg, w, text)
    mixed = hidden + ops.get_rows(hidden, ops.cont(3))
    return ops.mul_mat(w.encoder.layer[0].attention.self.query.weight, mixed)
"""


def test_calibration_does_not_pass_over_a_want_of_memory():
    def run_batch(_):
        raise NoMemoryError("this needs 1 GiB, more than is free")

    with pytest.raises(NoMemoryError):
        run_accepted(SimpleNamespace(state=[], run_batch=run_batch), [{}])


def test_calibration_skips_samples_that_the_graph_refuses(tmp_path):
    (builder := tmp_path / "row.py").write_text(ROW_THREE)
    model, text = rt.load(MODELS / "bert", precision="int16", builder=builder), "the cat sat down"
    wanted = rt.interpret(model.graph.select("embed"), **model.inputs(text)[0])["embedding"]
    np.testing.assert_allclose(model.embed(text), wanted, atol=5e-3)
    with pytest.raises(rt.InputError, match=r"get_rows of f32\[n, 32\]: id 3 is outside"):
        model.embed("")


def test_an_error_names_the_table_that_was_read(program):
    with pytest.raises(rt.InputError, match="get_rows of 't': id 5000"):
        program.run(ids=[5000])


def test_an_id_beyond_i32_is_refused(program):
    with pytest.raises(rt.InputError, match="4294967295"):
        program.executable.gather([{"ids": [2**32 - 1]}])


@pytest.mark.parametrize("key", ["continuing_subword_prefix", r"c\u006fntinuing_subword_prefix"])
def test_merges_that_would_abort_the_tokenizers_library_are_refused(key):
    source = '{"model": {"%s": "#", "merges": [["a", "%s"]]}}'
    assert check_source(source % (key, "#é"))
    with pytest.raises(ValueError, match="lack their prefix"):
        check_source(source % (key, "é"))


def test_a_tokenizer_may_not_blow_a_text_up():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    doubling = [tokenizers.normalizers.Replace("a", "aa")] * 40
    backend.normalizer = tokenizers.normalizers.Sequence(doubling)
    with pytest.raises(ValueError, match="times as long"):
        check_backend(backend, "other")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="exporting works on Linux only")
def test_an_export_cannot_be_made_for_lengths_that_overflow(tmp_path):
    builder = Path(__file__).parent.parent / "examples/alibi_bert.py"
    with pytest.warns(UserWarning, match="position_embeddings"):
        model = rt.load(MODELS / "bert", precision="f32", builder=builder, max_length=2**61)
    with pytest.raises(rt.InputError, match="give a lower max_length"):
        rt.export(model, tmp_path / "out")
