"""Model files, written and read from their specifications and with the `gguf` package."""

import json
import shutil
import struct
import zlib

import gguf
import msgpack
import numpy as np
from fixtures.changes import copy_with_changes
from safetensors.numpy import load_file, save_file

GGML_TYPES = ["f32", "f16", "q4_0", "q4_1"]


def ggml_file(folder, path, prefix, kind, old=False, tokens=None):
    """As bert.cpp (no prefix) or berts.cpp would. Returns the weights that it holds, in f32."""
    c = json.loads((folder / "config.json").read_text())
    tensors, code = load_file(folder / "model.safetensors"), GGML_TYPES.index(kind)
    tokens = tokens or vocabulary(folder)
    width, labels = c.get("hidden_size", c.get("dim")), len(tensors.get("classifier.bias", ()))
    inner = c.get("intermediate_size", c.get("hidden_dim"))
    heads = c.get("num_attention_heads", c.get("n_heads"))
    layers = c.get("num_hidden_layers", c.get("n_layers"))
    middle = {
        "": [width, inner, heads, layers],
        "distilbert.": [inner, heads, layers, 0, width, labels],
        "bert.": [inner, heads, layers, 0, width, labels, 1],
    }[prefix]
    header = [0x67676D6C, len(tokens), c["max_position_embeddings"], *middle, code]
    parts = [struct.pack(f"{len(header)}i", *header)]
    parts += [struct.pack("i", len(token.encode())) + token.encode() for token in tokens]
    for name, tensor in tensors.items():
        if prefix or not name.startswith("pooler"):
            own = code if (x := tensor.squeeze()).ndim == 2 else 0
            data, held = encoded(x, GGML_TYPES[own], old)
            tensors[name] = held.reshape(tensor.shape)
            fields = [x.ndim, len(name), own, *x.shape[::-1]]
            parts += [struct.pack(f"{len(fields)}i", *fields), name.encode(), data]
    path.write_bytes(b"".join(parts))
    return tensors


def encoded(x, kind, old):
    if kind in ("f32", "f16"):
        narrow = x.astype({"f32": "f4", "f16": "f2"}[kind])
        return narrow.tobytes(), narrow.astype("f4")
    ggml_type = gguf.GGMLQuantizationType[kind.upper()]
    rows = gguf.quantize(x, ggml_type)
    held, blocks = gguf.dequantize(rows, ggml_type), rows.reshape(x.size // 32, -1)
    if old:  # f32 scales, and neighbours in one byte.
        codes = np.hstack([blocks[:, -16:] & 15, blocks[:, -16:] >> 4])
        reals = blocks[:, :-16].copy().view("f2").astype("f4").view("u1")
        blocks = np.hstack([reals, codes[:, ::2] | codes[:, 1::2] << 4])
    return blocks.tobytes(), held


def vocabulary(folder):
    if (folder / "vocab.txt").exists():
        return (folder / "vocab.txt").read_text(encoding="utf-8").splitlines()
    numbers = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    return sorted(numbers, key=numbers.get)


def with_weights(folder, copy, tensors):
    shutil.copytree(folder, copy)
    save_file(load_file(folder / "model.safetensors") | tensors, copy / "model.safetensors")
    return copy


def with_classifier(folder, copy, labels):
    random = np.random.default_rng(0)
    tensors = {f"bert.{name}": x for name, x in load_file(folder / "model.safetensors").items()}
    for name, shape in (("weight", (labels, 32)), ("bias", labels)):
        tensors[f"classifier.{name}"] = random.normal(0, 0.2, shape).astype("f4")
    copy_with_changes(
        folder, copy, {"config.json": {"architectures": ["BertForSequenceClassification"]}}
    )
    save_file(tensors, copy / "model.safetensors")
    return copy


def rewritten_gguf(source, path, keys={}, drop=(), tensors={}, **options):  # noqa: B006
    """A copy with some keys changed (None removes one), and some tensors dropped or added."""
    reader = gguf.GGUFReader(source)
    fields = {name: each for name, each in reader.fields.items() if not name.startswith("GGUF.")}
    architecture = fields.pop("general.architecture").contents()
    writer = gguf.GGUFWriter(path, keys.get("general.architecture", architecture), **options)
    for name, field in fields.items():
        if (value := keys.get(name, field.contents())) is not None:
            writer.add_key_value(name, value, *field.types[:2])
    for name in keys.keys() - fields.keys() - {"general.architecture"}:
        if keys[name] is not None:
            writer.add_key_value(name, keys[name], gguf.GGUFValueType.get_type(keys[name]))
    for tensor in reader.tensors:
        if tensor.name not in drop:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def grt_contents(path):
    """The header and the weights of a .grt file, read as docs/files.md says."""
    data = path.read_bytes()
    magic, version, checksum, offset, length = struct.unpack_from("<8sIIQQ", data)
    assert (magic, version, offset + length) == (b"\x89GRT\r\n\x1a\n", 1, len(data))
    assert zlib.crc32(data[offset:]) == checksum
    header, tensors = msgpack.unpackb(data[offset:]), {}
    for entry in header["tensors"]:
        kind = gguf.GGMLQuantizationType[entry["type"].upper()]
        shape = gguf.quant_shape_to_byte_shape(entry["shape"], kind)
        stored = np.frombuffer(data, "u1", np.prod(shape), entry["offset"]).reshape(shape)
        assert (entry["offset"] % 64, zlib.crc32(stored)) == (0, entry["crc32"])
        tensors[entry["name"]] = np.float32(gguf.dequantize(stored, kind))
    return header, tensors
