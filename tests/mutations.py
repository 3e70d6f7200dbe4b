"""Changes to the structure of each kind of file, as a faulty or hostile writer would make them.

Each function takes a file's bytes and a `random.Random`, and gives bytes whose checksums are right.
"""

import copy
import dataclasses
import io
import json
import math
import pickle
import pickletools
import struct
import zipfile
import zlib
from contextlib import suppress

import msgpack
import numpy as np

import graphrt as rt
from graphrt import ops
from graphrt.graph import saved
from graphrt.graph.encodings import ENCODINGS
from graphrt.graph.op import DTYPES, REGISTRY, is_foreign
from graphrt.graph.sizes import as_dim
from graphrt.graph.sources import Input
from graphrt.graph.tensor import Tensor, ancestry

SMALL = [0, 1, 1, 2, 3, 4, 7, 16, 31, 32, 64, 255, -1, -2]
HUGE = [2**n + d for n in (12, 16, 20, 23, 24, 31, 32, 39, 61, 62, 63, 64) for d in (-1, 0)]
NUMBERS = [*SMALL, *HUGE[:-1], -(2**31), -(2**39), -(2**63)]
WORDS = ["", "n", "m", "past", "inf", "ids", "sum", "max", "source.0", "#", "\0", "é" * 999]
WORDS += [*DTYPES, *ENCODINGS, "f8e4m3", "f8e5m2"]
REALS = [0.5, 0.0, -1.0, 1e-45, 1e39, math.inf, -math.inf, math.nan]
KINDS = [kind for kind in REGISTRY.values() if not is_foreign(kind)]
FIELDS = sorted({field.name for kind in KINDS for field in dataclasses.fields(kind)})
TEMPLATES = [
    "{{", "{{ messages.x.y }}", "{{ 1 / 0 }}", "{{ ''.__class__.__mro__ }}", "{{ 'a' * 2**33 }}",
    "{{ 9 ** (9 ** 9) }}", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{{" + "(" * 5000,
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
]  # fmt: skip


@dataclasses.dataclass
class Raw:
    """A value as msgpack and as JSON, for what their writers refuse to write."""

    packed: bytes
    text: str


def nest(chance):
    depth = chance.choice([30, 200, 500, 1000, 100_000])
    return Raw(b"\x91" * depth + b"\x01", "[" * depth + "1" + "]" * depth)


class Twice(str):
    """A key that is written beside its equal."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def packed(item):
    raws = []

    def stand_in(item):
        if not isinstance(item, Raw):
            return saved.encode(item)
        raws.append(item)
        return "\1raw\1"

    data = msgpack.packb(item, default=stand_in)
    for raw in raws:
        data = data.replace(msgpack.packb("\1raw\1"), raw.packed, 1)
    return data


def as_json(item):
    text = json.dumps(item, default=lambda x: f"<<{x.text}>>" if isinstance(x, Raw) else "x")
    return text.replace('"<<[', "[").replace(']>>"', "]")


def size(chance):
    def term():
        names = chance.choices(["n", "n", "m", "past", "inf"], k=chance.choice([0, 1, 1, 2, 3, 9]))
        return [names, chance.choice(chance.choice([SMALL, NUMBERS]))]

    return {"$size": [term() for _ in range(chance.choice([1, 1, 2, 3, 300]))]}


def array(chance):
    dtype = chance.choice(list(DTYPES))
    shape = chance.choices([0, 1, 2, 18, 32, 34], k=chance.randrange(3))
    data = chance.randbytes(math.prod(shape) * DTYPES[dtype].itemsize)
    return {"$array": [dtype, shape if chance.random() < 0.8 else [-1, 2**39], data]}


def anything(chance):
    return chance.choice([
        lambda: chance.choice(NUMBERS), lambda: chance.choice(WORDS), lambda: chance.choice(REALS),
        lambda: chance.choice([None, True, False, [], [[]], {}, b"x", {"": {}}]),
        lambda: chance.choices(NUMBERS, k=chance.choice([1, 2, 3, 40, 9999])),
        lambda: size(chance), lambda: array(chance), lambda: nest(chance),
    ])()  # fmt: skip


def like(value, chance):
    """Mostly of the same type, so that it gets past the first check."""
    if chance.random() < 0.25:
        return anything(chance)
    match value:
        case bool():
            return not value
        case int():
            near = [min(max(n, -(2**63)), 2**64 - 1) for n in (value - 1, value + 1, value * 2)]
            return chance.choice(chance.choice([near, NUMBERS]))
        case float():
            return chance.choice(REALS)
        case str():
            return chance.choice([*WORDS, value * 2, value[:-1], value.upper()])
    return anything(chance)


def change(holder, chance, keys=()):
    """Add, remove, repeat or replace something, at any depth."""
    while holder:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(value := holder[key], dict | list) or chance.random() < 0.2:
            break
        holder = value
    how = chance.choice(["add", "remove", "repeat", *["replace"] * 4]) if holder else "add"
    if how == "replace":
        holder[key] = like(value, chance)
    elif how == "remove":
        del holder[key]
    elif isinstance(holder, list):
        more = [anything(chance)] if how == "add" else [value] * chance.choice([1, 1, 2, 300])
        holder[chance.randint(0, len(holder)) : 0] = more
    elif how == "add":
        holder[chance.choice([*keys, *WORDS[:9]])] = like(chance.choice([1, "", 0.5]), chance)
    else:
        holder[Twice(key)] = like(value, chance)


def scramble(data, chance):
    """Blind damage, mostly to the header and to the records just before a tensor's name."""
    data = bytearray(data)
    name = max(data.find(b".weight", chance.randrange(len(data))), 0)
    places = [chance.randrange(n) for n in (48, 1500, len(data))]
    place = chance.choice([*places, *[name + chance.randrange(-60, 40)] * 2]) % len(data)
    match chance.randrange(6):
        case 0:
            del data[place:]
        case 1:
            del data[place : place + chance.randint(1, 8)]
        case 2 | 3:
            data[place] ^= 1 << chance.randrange(8)
        case _:
            width = chance.choice([4, 8])
            data[place : place + width] = whole(chance.choice(NUMBERS), width)
    return bytes(data)


def whole(number, width):
    return (number % 2 ** (8 * width)).to_bytes(width, "little")


# Graphs


def attribute(annotation, x, chance):
    """Of the right type, and often near to what would suit `x`."""
    n = as_dim("n")
    number = lambda: chance.choice(SMALL if chance.random() < 0.85 else HUGE[:-8])  # noqa: E731
    dim = lambda: chance.choice([number(), number(), *x.shape, n + number(), n * number(), n * n])  # noqa: E731
    match annotation:
        case "int":
            return chance.randint(-1, x.ndim)
        case "Dim":
            return dim()
        case "float" | "float | Size":
            return chance.choice([*REALS, number(), dim()])
        case "Shape":
            base = chance.choice([x.shape, x.shape, (0,) * x.ndim, x.shape[::-1], (1, *x.shape)])
            return tuple(dim() if chance.random() < 0.3 else each for each in base)
        case "tuple[int, ...]":
            steps = [chance.choice([1, 1, -1, number()]) for _ in x.shape]
            return tuple(chance.choice([chance.sample(range(x.ndim), x.ndim), steps]))
        case "Array":
            dtype, _, _ = array(chance)["$array"]
            return np.ones(chance.choices([1, 2, 18, 32], k=chance.randrange(3)), DTYPES[dtype])
    return chance.choice([*DTYPES, "f32", "i32", "sum", "max", "q4_0", "q8_0", "f8e4m3", "f8e5m2"])


def random_node(pool, chance):
    """Any op that a file may hold, on whatever its type rule lets through."""
    kinds = [kind for kind in KINDS if kind.version and not issubclass(kind, Input)]
    kind = chance.choice(kinds + [kind for kind in kinds if dataclasses.fields(kind)] * 3)
    for _ in range(30):
        x, count = chance.choice(pool[-2:]), chance.choice([0, 1, 1, 2, 2, 3])
        operands = chance.sample([x, *chance.choices([x, *pool], k=2)][:count], count)
        fields = [field for field in dataclasses.fields(kind) if field.name != "identity"]
        with suppress(Exception):
            return Tensor(kind(*(attribute(f.type, x, chance) for f in fields)), operands)
    return pool[-1]


def add_detour(document, apart, chance):
    """Put new nodes in the way of one, whose readers still get the type that they expect."""
    records, nodes = document["nodes"], []
    for record in msgpack.unpackb(packed(records), object_hook=saved._decode, use_list=False):
        if "tensor" in record:
            nodes.append(apart[record["tensor"]])
        else:
            nodes.append(Tensor(saved._op(record), [nodes[n] for n in record["inputs"]]))
    place = chance.choice([n for n, x in enumerate(nodes) if x.dtype == "f32"])
    pool = [*chance.choices(nodes[: place + 1], k=4), nodes[place]]
    for _ in range(chance.randint(1, 5)):
        pool.append(random_node(pool, chance))
    end = nodes[place]
    for x in pool[-2:]:
        with suppress(rt.Error):
            end = end + (x if x.shape == end.shape else ops.sum(x))
    for _ in range(chance.choice([0] * 30 + [1200])):
        end = ops.permute(end, range(end.ndim))
    old = set(nodes)
    new = [x for x in ancestry([end], stop=old) if x not in old]
    numbers = {x: n for n, x in enumerate([*nodes[: place + 1], *new])}
    moved = lambda n: n + len(new) * (n >= place)  # noqa: E731
    for record in records[place + 1 :]:
        if "inputs" in record:
            record["inputs"] = [*map(moved, record["inputs"])]
    document["outputs"] = {name: moved(n) for name, n in document["outputs"].items()}
    records[place + 1 : 0] = [saved._record(x, numbers) | {"names": [], "origin": ""} for x in new]


def change_graph(document, apart, chance):
    records = document["nodes"]
    place = chance.choice([n for n, record in enumerate(records) if "op" in record])
    record = records[place]
    match chance.randrange(12):
        case 0:
            change(document, chance)
        case 1:
            change(record, chance, ["tensor", "key"])
        case 2 | 3:
            held = [each["attributes"] for each in records if each.get("attributes")]
            change(chance.choice(held), chance, FIELDS)
        case 4:  # A field that is not written, with one value for all the nodes that have it.
            name = chance.choice(dataclasses.fields(REGISTRY["constant"])).name
            name, value = chance.choice([name, chance.choice(FIELDS)]), like("x", chance)
            for each in records:
                if "op" in each and name in REGISTRY[each["op"]].__dataclass_fields__:
                    each["attributes"][name] = value
        case 5:
            names = set(record["attributes"])
            alike = [x for x in KINDS if set(x.__dataclass_fields__) - {"identity"} == names]
            kind = chance.choice(chance.choice([alike, alike, KINDS]) or KINDS)
            record |= {"op": kind.name, "version": kind.version}
        case 6:
            inputs, other = record["inputs"], chance.randrange(max(place - 9, 0), place + 1)
            start = chance.randint(0, len(inputs))
            inputs[start : start + chance.choice([0, 1, 1, 1])] = [other] * chance.choice([0, 1, 1])
        case 7:
            name = chance.choice([*document["outputs"], *WORDS[:10]])
            if chance.random() < 0.5:
                document["outputs"][name] = place
            else:
                names = [name for each in records for name in each["names"]]
                name = chance.choice([name, "source.9", *chance.choices(names or [name], k=2)])
                for each in records:
                    each["names"] = [x for x in each["names"] if x != name]
                record["names"].append(name)
        case _:
            add_detour(document, apart, chance)


def saved_graph(data, chance):
    change_graph(document := msgpack.unpackb(data), [], chance)
    return packed(document)


# .grt

STAGES = {
    "normalizer": [
        {"type": "Replace", "pattern": {"String": ""}, "content": "a"},
        {"type": "Replace", "pattern": {"Regex": "(a*)*\\1b"}, "content": ""},
        {"type": "Precompiled", "precompiled_charsmap": "BAAAAP////8="},
        {"type": "Prepend", "prepend": ""},
        {
            "type": "Sequence",
            "normalizers": [{"type": "Replace", "pattern": {"Regex": "."}, "content": "aaaa"}] * 20,
        },
    ],
    "pre_tokenizer": [
        {"type": "FixedLength", "length": 0},
        {"type": "Split", "pattern": {"Regex": ".*"}, "behavior": "Removed", "invert": False},
    ],
    "post_processor": [
        {"type": "BertProcessing", "sep": ["a", 2**31], "cls": ["b", 2**32 - 1]},
        {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "a", "type_id": 2**31}}],
            "pair": [{"Sequence": {"id": "B", "type_id": 2**31}}] * 2,
            "special_tokens": {},
        },
    ],
    "decoder": [{"type": "Strip", "content": "a", "start": 99, "stop": 99}],
}


def change_tokenizer(record, chance):
    backend, stage = json.loads(record["backend"]), chance.choice(list(STAGES))
    if chance.random() < 0.25:
        backend[stage] = copy.deepcopy(chance.choice([None, *STAGES[stage]]))
    else:
        change(backend, chance)
    record["backend"] = as_json(backend)


def grt(data, chance, tensors):
    offset = struct.unpack_from("<Q", data, 16)[0]
    header, body = msgpack.unpackb(data[offset:]), bytearray(data[:offset])
    entry = chance.choice(header["tensors"])
    match chance.randrange(12):
        case 0:
            change(header, chance)
        case 1 | 2:
            change(header["usage"], chance)
            if isinstance(generation := header["usage"].get("generation"), dict):
                generation |= chance.choice([{}, {}, {"chat_template": chance.choice(TEMPLATES)}])
        case 3 if header["tokenizer"]:
            change(header["tokenizer"], chance)
        case 4 | 5 if header["tokenizer"]:
            change_tokenizer(header["tokenizer"], chance)
        case 6:
            chance.choice([
                lambda: change(entry, chance), lambda: entry["shape"].reverse(),
                lambda: entry.update(type=chance.choice(WORDS)),
                lambda: entry.update(name=header["tensors"][0]["name"]),
            ])()  # fmt: skip
        case 7:  # One more tensor, in the place of another.
            dtype, shape, content = array(chance)["$array"]
            if chance.random() < 0.5:
                dtype, shape = chance.choice(["f32", "i32", "f16", "bool"]), entry["shape"]
                content = chance.randbytes(math.prod(shape) * DTYPES[dtype].itemsize)
            body += bytes(-len(body) % 64)
            added = {"type": dtype, "shape": shape, "offset": len(body)}
            for record in header["graph"]["nodes"]:
                if record.get("tensor") == header["tensors"].index(entry):
                    record["tensor"] = len(header["tensors"])
            header["tensors"].append(entry | added | {"crc32": zlib.crc32(content)})
            body += content
        case _:
            change_graph(header["graph"], tensors, chance)
    end = packed(header)
    body[12:32] = struct.pack("<IQQ", zlib.crc32(end), len(body), len(end))
    return bytes(body + end)


# GGUF and ggml

CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
BLOCKS = {0: (1, 4), 1: (1, 2), 30: (1, 2), 2: (32, 18), 3: (32, 20), 8: (32, 34), 12: (256, 144)}
MORE_KEYS = """
    general.alignment split.count split.no general.sampling.temp general.sampling.top_k
    general.sampling.top_p general.sampling.penalty_repeat tokenizer.ggml.eot_token_id
    tokenizer.ggml.mask_token_id tokenizer.ggml.bos_token_id tokenizer.ggml.padding_token_id
    .pooling_type .rope.freq_base .rope.scaling.factor .rope.scaling.original_context_length
    .rope.scaling.yarn_beta_fast .rope.scaling.yarn_log_multiplier .rope.dimension_count
    .attention.key_length .attention.head_count_kv .attention.sliding_window .expert_count
    .attention.sliding_window_pattern .expert_used_count .expert_group_count .expert_shared_count
    .expert_group_used_count .leading_dense_block_count
""".split()  # noqa: SIM905


def fields(file, codes):
    return list(struct.unpack(f"<{codes}", file.read(struct.calcsize(f"<{codes}"))))


def read_value(file, kind):
    if kind == ARRAY:
        kind, count = fields(file, "IQ")
        return [kind, [read_value(file, kind) for _ in range(count)]]
    return file.read(*fields(file, "Q")) if kind == STRING else fields(file, CODES[kind])[0]


def written(kind, value):
    if kind == ARRAY:
        kind, items = value
        return struct.pack("<IQ", kind, len(items)) + b"".join(written(kind, x) for x in items)
    if kind == STRING:
        return struct.pack("<Q", len(value)) + value
    if CODES[kind] in "fd":
        with np.errstate(over="ignore"):
            return np.array(value, CODES[kind]).tobytes()
    return whole(int(value), struct.calcsize(CODES[kind]))


def gguf_value(kind, chance):
    if kind == ARRAY:
        kind = chance.choice([*CODES, STRING, STRING, ARRAY])
        return [kind, [gguf_value(kind, chance) for _ in range(chance.randrange(3))]]
    if kind == STRING:
        known = ["bert", "llama", "deepseek2", "modern-bert", "gpt2", "t5", "yarn", "linear"]
        return chance.choice([*WORDS[:12], *known, "[MASK]", "a b", "▁"]).encode()
    return chance.choice(REALS + SMALL if CODES[kind] in "fd" else NUMBERS)


def change_tensors(tensors, chance):
    """Each is [name, type, sizes, bytes]."""
    tensor, other = chance.choices(tensors, k=2)
    name, kind, sizes, _ = tensor
    match chance.randrange(8):
        case 0:
            tensors.remove(tensor)
        case 1:
            names = [name, name.replace(b".0.", b".%d." % chance.choice(NUMBERS))]
            names += [name.replace(b"weight", b"bias"), b"rope_freqs.weight", b"cls.weight"]
            tensors.append([chance.choice(names), *other[1:]])
        case 2:
            tensor[0], other[0] = other[0], name
        case 3:
            sizes[chance.randrange(len(sizes))] = chance.choice(NUMBERS)
        case 4:
            tensor[1] = chance.choice([*range(40), *NUMBERS])
        case _:  # Another type or shape, with as many bytes as that needs.
            kind = chance.choice([kind, 0, 1, chance.choice(list(BLOCKS))])
            start = chance.randint(0, len(sizes))
            more = chance.choices([1, 2, 3, 32, 33, 256], k=chance.randrange(2))
            sizes[start : start + chance.randrange(2)] = more
            count, width = BLOCKS.get(kind, (1, 1))
            tensor[1], tensor[3] = kind, chance.randbytes(math.prod(sizes) // count * width)


def gguf(data, chance):
    file, keys, tensors = io.BytesIO(data[8:]), [], []
    counts = fields(file, "QQ")
    for _ in range(counts[1]):
        name, (kind,) = read_value(file, STRING), fields(file, "I")
        keys.append([name, kind, read_value(file, kind)])
    for _ in range(counts[0]):
        name, sizes = read_value(file, STRING), fields(file, f"{fields(file, 'I')[0]}Q")
        kind, offset = fields(file, "IQ")
        tensors.append([name, kind, sizes, offset])
    first = (end := 8 + file.tell()) + -end % 32
    for tensor in tensors:
        (count, width), start = BLOCKS[tensor[1]], first + tensor[3]
        tensor[3] = data[start : start + math.prod(tensor[2]) // count * width]

    prefix = next(value for name, _, value in keys if name == b"general.architecture")
    for _ in range(chance.choice([1, 1, 2, 3])):
        key = chance.choice([key for key in keys if not key[0].startswith(b"general.")] + keys[:1])
        match chance.randrange(10):
            case 0:
                keys.remove(key)
            case 1 | 2:
                name = chance.choice([key[0], *map(str.encode, MORE_KEYS)])
                kind = chance.choice([4, 4, 6, 6, 11, STRING, ARRAY])
                name = prefix * name.startswith(b".") + name
                keys.append([name, kind, gguf_value(kind, chance)])
            case 3:
                key[1] = chance.choice([*CODES, 10, 11, STRING, ARRAY])
                key[2] = gguf_value(key[1], chance)
            case 4 | 5 | 6 if key[0] == b"tokenizer.chat_template":
                key[1:] = STRING, chance.choice(TEMPLATES).encode()
            case 4 | 5 | 6 if key[1] == ARRAY:
                kind, items = key[2]
                start = chance.randint(0, len(items))
                more = [chance.choice([gguf_value(kind, chance), *items[:1]])]
                items[start : start + chance.choice([0, 1, 1, 999])] = more * chance.randrange(3)
            case 4 | 5 | 6:
                key[2] = gguf_value(key[1], chance)
            case _:
                change_tensors(tensors, chance)
                break

    head = data[:8] + struct.pack("<QQ", len(tensors), len(keys))
    head += b"".join(written(STRING, n) + whole(kind, 4) + written(kind, x) for n, kind, x in keys)
    body = b""
    for name, kind, sizes, content in tensors:
        head += written(STRING, name) + whole(len(sizes), 4)
        head += b"".join(whole(n, 8) for n in sizes) + whole(kind, 4) + whole(len(body), 8)
        body += content + bytes(-len(content) % 32)
    return head + bytes(-len(head) % 32) + body


def ggml(data, chance, words, old):
    """`words` is the header's length, and `old` says whether its blocks have f32 scales."""
    file, tensors = io.BytesIO(data[4:]), []
    header = fields(file, f"{words}I")
    tokens = [file.read(*fields(file, "I")) for _ in range(header[0])]
    while file.tell() + 4 < len(data):
        axes, length, kind = fields(file, "3I")
        sizes, name = fields(file, f"{axes}I"), file.read(length)
        count, width = BLOCKS[kind]
        width += 2 * (kind - 1) * (old and kind > 1)
        tensors.append([name, kind, sizes, file.read(math.prod(sizes) // count * width)])
    match chance.randrange(5):
        case 0 | 1:
            for place in chance.sample(range(words), chance.choice([1, 1, 2])):
                header[place] = chance.choice([*NUMBERS, header[place] + 1, header[place] * 2])
        case 2:
            start, more = chance.randrange(len(tokens)), [gguf_value(STRING, chance)]
            tokens[start : start + chance.choice([0, 1, 5, 999])] = more * chance.choice([0, 1, 99])
            header[0] = len(tokens)
        case _:
            change_tensors(tensors, chance)
    parts = [data[:4], *(whole(n, 4) for n in header), *(whole(len(x), 4) + x for x in tokens)]
    for name, kind, sizes, content in tensors:
        parts += [*(whole(n, 4) for n in (len(sizes), len(name), kind, *sizes)), name, content]
    return b"".join(parts)


# Pickles

LAUGHS = b"K\1" + b"2\x86" * 60  # A tuple of two of a tuple of two of...
MEMO_LAUGHS = b"K\1" + b"q\xfeh\xfe\x86" * 60
OPCODES = [
    *(code.code.encode("latin-1") for code in pickletools.opcodes if not code.arg),
    b"cos\nsystem\n", b"ccollections\nOrderedDict\n", b"ctorch\nDoubleStorage\n", b"h\1", b"h\5",
    b"ctorch._utils\n_rebuild_parameter\n", b"r\xff\xff\xff\x7f", b"\x8e" + whole(2**62, 8),
    b"\x96" + whole(2**33, 8), b"\x95" + whole(2**40, 8), b"X\xff\xff\xff\x7f", b"\x82\1",
    b"K\1" + b"\x85" * 300_000, b"]" * 100_000 + b"a" * 99_999, LAUGHS, MEMO_LAUGHS,
    b"(" + b"K\1" * 9999 + b"t", b"L" + b"9" * 99_999 + b"L\n",
]  # fmt: skip


def pickled(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def change_pickle(data, chance):
    """Of the pickle that `data` begins with."""
    found = list(pickletools.genops(data))
    starts = [start for _, _, start in found]
    codes = [data[a:b] for a, b in zip(starts, [*starts[1:], starts[-1] + 1], strict=True)]
    numbers = [n for n, (code, _, _) in enumerate(found) if code.name.startswith("BININT")]
    texts = [n for n, (code, _, _) in enumerate(found) if code.name == "BINUNICODE"]
    for _ in range(chance.choice([1, 1, 2])):
        place = chance.randrange(len(codes))
        match chance.randrange(8):
            case 0 | 1 | 2 if numbers:  # Offsets, shapes and strides.
                codes[chance.choice(numbers)] = pickled(chance.choice(NUMBERS))
            case 3 if texts:
                codes[chance.choice(texts)] = chance.choice([codes[chance.choice(texts)], *OPCODES])
            case 4:
                codes[chance.choice(numbers + texts or [place])] = pickled(
                    chance.choice([*REALS, *WORDS, None, True, (), [1], {}, -(2**99), 2**99])
                )
            case 5:
                codes[place] = codes[place] * chance.choice([0, 2, 999])
            case _:
                codes[place] = chance.choice(OPCODES) + codes[place] * chance.randrange(2)
    return b"".join(codes) + data[starts[-1] + 1 :]


def torch_stream(data, chance):
    """Five pickles, then each storage after its count."""
    file, starts = io.BytesIO(data), [0]
    for _ in range(5):
        starts.append(list(pickletools.genops(file))[-1][2] + 1)
    if (start := chance.choice([*starts, *[starts[3]] * 12])) == starts[5]:
        return data[:start] + whole(chance.choice(NUMBERS), 8) + data[start + 8 :]
    return data[:start] + change_pickle(data[start:], chance)


def torch_zip(data, chance):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = [[name, archive.read(name)] for name in archive.namelist()]
    member = chance.choice(members)
    match chance.randrange(12):
        case 0:
            members.remove(member)
        case 1:
            members.append([member[0], chance.choice(members)[1]])
        case 2:
            member[1] = member[1][: chance.randrange(len(member[1]) + 1)]
        case _:
            member = next(each for each in members if each[0].endswith("data.pkl"))
            member[1] = change_pickle(member[1], chance)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members:
            archive.writestr(name, content, chance.choice([0] * 999 + [zipfile.ZIP_DEFLATED]))
        if chance.random() < 0.1:  # The directory is written from these.
            field = chance.choice(["file_size", "compress_size", "header_offset"])
            setattr(chance.choice(archive.filelist), field, chance.choice(HUGE[:-1]))
    return file.getvalue()
