"""Load seeded mutants of a model file under a memory cap: python mutants.py FILE COUNT [SEED]

Each must give an rt.Error or run. Those whose graph is new run with every buffer fenced.
"""

import faulthandler
import os
import random
import re
import resource
import struct
import sys
import warnings
import zlib
from pathlib import Path

import msgpack
from guarded import run_guarded

import graphrt as rt

NUMBERS = [0, 1, 2, 3, 7, 31, 64, 255, -1, -2, 2**16, 2**24, 2**31 - 1, 2**32 - 1, 2**39, 2**63 - 1]
ODDITIES = [None, True, 0.5, float("nan"), "", "n", "u8", "q8_0", [], [[]], {}, b"x"]
SIZES = [
    {"$size": [[names, count]]} for names in (["n"], ["m"], ["n"] * 9) for count in (-1, 2, 2**30)
]


def mutate_bytes(data, chance):
    """Mostly the header, and the records just before a tensor's name."""
    data = bytearray(data)
    names = [n for n in range(len(data)) if data.startswith((b".weight", b".bias"), n)]
    place = chance.choice(
        [chance.randrange(n) for n in (48, 1500, len(data))]
        + [chance.choice(names) + chance.randrange(-60, 40)] * 2
    )
    match chance.randrange(6):
        case 0:
            del data[place:]
        case 1:
            del data[place : place + chance.randint(1, 8)]
        case 2 | 3:
            data[place % len(data)] ^= 1 << chance.randrange(8)
        case _:
            size = chance.choice([4, 8])
            data[place : place + size] = (chance.choice(NUMBERS) % 2 ** (8 * size)).to_bytes(
                size, "little"
            )
    return data


def mutate_header(data, chance):
    """As a faulty writer would, with a checksum that is right."""
    offset = struct.unpack_from("<Q", data, 16)[0]
    header = msgpack.unpackb(data[offset:])
    nodes = header["graph"]["nodes"]
    attributed = [node["attributes"] for node in nodes if node.get("attributes")]
    holder = chance.choice(
        [header, header["usage"], chance.choice(nodes), *chance.choices(attributed, k=3)]
    )
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(value := holder[key], dict | list) or not value or chance.random() < 0.2:
            break
        holder = value
    near = [value - 1, value + 1, value * 2] * 8 if type(value) is int else []
    holder[key] = chance.choice(
        [*near, *NUMBERS, *ODDITIES, *SIZES, chance.choice(nodes).get("op")]
    )
    packed = msgpack.packb(header)
    return (
        data[:12]
        + struct.pack("<IQQ", zlib.crc32(packed), offset, len(packed))
        + data[32:offset]
        + packed
    )


def exercise(path, seen):
    model = rt.load(path, precision="f32", **({"lowercase": True} if path.suffix == ".bin" else {}))
    inputs = model.inputs(["the cat", ("Café 中文", "a " * 99)])
    graph = model.graph.select(model.task)
    if (text := str(graph)) not in seen:
        seen.add(text)
        rt.compile(graph).run_batch(inputs)  # Lengths and ids that do not suit are refused here.
        run_guarded(graph, inputs)


def main(source, count, seed=0):
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    warnings.simplefilter("ignore")
    data, seen, refused = source.read_bytes(), set(), 0
    for number in range(seed, seed + count):
        chance, path = random.Random(number), source.with_stem(f"mutant-{number}")
        mutate = mutate_header if source.suffix == ".grt" and number % 4 else mutate_bytes
        path.write_bytes(mutate(data, chance))
        print(path, flush=True)
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            exercise(path, seen)
        except rt.Error as error:
            assert not isinstance(error.__cause__, MemoryError | RecursionError), error
            refused += 1
        path.unlink()
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    assert 0 < refused < count and peak < 2**19


if __name__ == "__main__":
    os.environ["GRAPHRT_CACHE_MIB"] = "0"
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
