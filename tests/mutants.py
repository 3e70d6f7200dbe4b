"""Fuzz one reader, through to running the model, under caps on memory and time.

    python tests/mutants.py {grt,graph,gguf,ggml,pickle} (--seconds S | --count N) [--first K]

Each mutant must give an rt.Error or a result. It follows from its number, so `--first K --count 1`
repeats one. The last line gives the totals, and the status is 1 if any failed.
"""

import argparse
import faulthandler
import functools
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

import mutations
import numpy as np
from foreign import ggml_file
from guarded import run_guarded
from random_graphs import RandomGraph

import graphrt as rt
from graphrt.codegen import driver
from graphrt.codegen.kernels import Compiled, define_kernel, structure
from graphrt.formats import grt
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import magnitude, product
from graphrt.ops.stored import leaves
from graphrt.runtime import compiler
from graphrt.runtime.loader import Loader
from graphrt.schedule.verify import verify
from graphrt.simd.machine import Library
from graphrt.simd.module import Module
from graphrt.simd.targets import choose_target
from graphrt.tasks.blueprint import Blueprint

FIXTURES = Path(__file__).parent / "fixtures"
MOST_ADDRESSES, MOST_RESIDENT, MOST_CPU_SECONDS, MOST_SECONDS = 4 << 30, 1 << 30, 30, 600
MOST_ELEMENTS, BEYOND_MEMORY = 2**26, 2**41
TEXTS = ["the cat", "", "Café 中文 " + "a " * 99, "a" * 40]
ORIGINALS = {  # The first of each are enough for a short run.
    "grt": [
        "gguf/bert-q4_0.gguf", "decoders/llama", "decoders/t5", "families/modernbert.fill_mask",
        "families/deberta-v3.tag", "gguf/v3.gguf", "gguf/qwen2.gguf", "families/roberta.answer",
        "models/cross-encoder", "models/sentence-prompts", "gguf/xlm-roberta.gguf",
    ],
    "graph": range(60),
    "gguf": [
        "bert-q4_0", "qwen2", "llama", "v3", "v2-lite", "modernbert", "nomic", "xlm-roberta",
        "roberta-classifier", "bert-bf16",
    ],
    "ggml": [
        ("distilbert-classifier", "distilbert.", "q4_1", True), ("bert", "", "q4_0", False),
        ("bert-classifier", "bert.", "f16", False), ("bert", "", "f32", False),
    ],
    "pickle": [
        ("bert-pickled", "pytorch_model.bin", mutations.torch_zip),
        ("bert-pickled-old", "pytorch_model-00001-of-00002.bin", mutations.torch_stream),
    ],
}  # fmt: skip


def write_grt(blueprint, path):
    """With the weights as they are stored. `rt.convert` would spend seconds on measuring them."""
    with path.open("wb") as file:
        writer = grt.Writer(file)
        numbers = {
            x: writer.add(stored.label, dtype, x.shape, [stored.array])
            for x, (stored, dtype) in leaves(blueprint.graph).items()
        }
        writer.finish(blueprint.header(numbers))


@functools.cache
def original(reader, index, folder):
    """What to open, the file to damage, its bytes, and how to damage them."""
    choice, path = ORIGINALS[reader][index], folder / f"{index}.{reader}"
    file = path
    if reader == "grt":
        write_grt(Blueprint.open(FIXTURES / choice), intact := path.with_suffix(".intact"))
        shutil.copy(intact, path)
        mutate = functools.partial(mutations.grt, tensors=grt.read(intact).tensors)
    elif reader == "graph":
        RandomGraph(choice).graph.save(path)
        mutate = mutations.saved_graph
    elif reader == "gguf":
        shutil.copy(FIXTURES / "gguf" / f"{choice}.gguf", path)
        mutate = mutations.gguf
    elif reader == "ggml":
        source, prefix, kind, old = choice
        ggml_file(FIXTURES / "models" / source, path, prefix, kind, old)
        words = {"": 7, "distilbert.": 9, "bert.": 10}[prefix]
        mutate = functools.partial(mutations.ggml, words=words, old=old)
    else:
        source, name, mutate = choice
        file = shutil.copytree(FIXTURES / "models" / source, path, dirs_exist_ok=True) / name
    return path, file, file.read_bytes(), mutate


def remember_code():
    """LLVM would take nearly all the time, though a mutant has few kernels that are new.

    So each kernel is compiled once, by itself, and programs call it by its address.
    """
    generate, known, kernels = compiler.generate, {}, {}

    def linked_kernel(module, name, group, lengths):
        if (key := (structure(group), *lengths)) not in kernels:
            own = Module(module.target)
            scratch = define_kernel(own, "kernel", group, lengths, public=True).scratch_bytes
            kernels[key] = Library(own.object_code(), ["kernel"]), scratch
        library, scratch = kernels[key]

        def call(k, *arguments):
            k.call_address(k.index(library.address("kernel")), *arguments)

        return Compiled(module.define(name, ["i64*", "i64*", "i64*", "u8*", "i64"], call), scratch)

    def remembered(plan, lengths, target):
        steps = tuple((structure(step.group), *step.slots) for step in plan.steps)
        key = steps, repr([(x.extent, x.size, x.offsets) for x in plan.zones]), *lengths
        if key not in known:
            module, scratch = generate(plan, lengths, target)
            code = module.object_code()
            known[key] = SimpleNamespace(object_code=lambda: code), scratch
        return known[key]

    compiler.generate, driver.define_kernel = remembered, linked_kernel


def remember_programs():
    """Where only a tokenizer, a setting or a weight has changed, even the passes are spared."""
    load, known = Loader.load, {}

    def remembered(loader, graph, cached_as=None, whole=None):
        if not cached_as or loader.precision != "f32":
            return load(loader, graph, cached_as, whole)
        if (text := str(graph)) not in known:
            if len(known) > 200:  # Each keeps a file open.
                del known[next(iter(known))]
            known[text] = load(loader, graph, cached_as, whole)
        known[text] = known.pop(text)
        return known[text]

    Loader.load = remembered


def fenced(graph, batch, precision="f32"):
    """A read of memory that is not the program's own faults, or makes the two runs differ."""
    program = rt.compile(graph, precision, threads=1)
    program.run_batch(batch)  # What does not suit is refused here.
    program.state.clear()
    results = run_guarded(graph, batch, precision, program=program)
    for guarded, ordinary in zip(*results, strict=True):
        np.testing.assert_equal({name: guarded[name] for name in ordinary}, ordinary)


def planned(graph):
    signature, target = Signature.of(graph := graph.select(None)), choose_target()
    verify(compiler.make_plan(graph, "f32", target), signature, [])


def run_graph(path, chance, _):
    graph, numbers = rt.Graph.load(path), np.random.default_rng(0)
    if MOST_ELEMENTS < max(magnitude(product(x.shape), 17) for x in graph.nodes()) < BEYOND_MEMORY:
        # A sound program that only needs more than the caps allow. Its plan is still verified.
        return [lambda: str(graph), lambda: planned(graph)]
    batch = []
    for _ in range(2):
        lengths = {str(dim): 0 for x in graph.inputs.values() for dim in x.shape}
        lengths = {name: chance.choice([0, 1, 3, 3, 4, 7, 17, 17]) for name in lengths}
        batch.append({})
        for name, x in graph.inputs.items():
            shape = [dim if isinstance(dim, int) else lengths[str(dim)] for dim in x.shape]
            if name not in graph.states and np.prod(shape, dtype=float) < 2**20:
                batch[-1][name] = numbers.integers(0, 2, shape).astype(rt.graph.op.DTYPES[x.dtype])
    precision = chance.choice(["f32", "f32", "auto", "int8"])
    return [
        lambda: str(graph),
        lambda: rt.interpret(graph, **batch[0]),
        lambda: fenced(graph, batch, precision),
    ]


def run_model(path, chance, precisions):
    options = {"lowercase": True} if path.suffix == ".ggml" and chance.random() < 0.5 else {}
    model = rt.load(path, precision=chance.choice(precisions), threads=1, **options)
    tasks = {
        "embed": lambda: model.embed(TEXTS),
        "classify": lambda: model.classify([*TEXTS, tuple(TEXTS[::2])]),
        "score": lambda: model.rerank("the cat", TEXTS),
        "tag": lambda: model.tag(TEXTS),
        "answer": lambda: model.answer("who", [TEXTS[0], TEXTS[2]]),
        "fill_mask": lambda: model.fill_mask(f"the {model.mask_token} sat"),
        "encode": lambda: model.hidden_states(TEXTS),
        "generate": lambda: chance.choice([
            lambda: model.generate(["the cat", "a"], 3, seed=0),
            lambda: model.generate([1, 2, 3], 3, seed=0),
            lambda: model.chat("the cat", 3, seed=0),
        ])(),
        "logits": lambda: chance.choice([model.logits, model.perplexity])(
            [1, 2, 3], [4, 5] if "source" in model.graph.inputs else None
        ),
    }  # fmt: skip
    calls = [call for entry, call in tasks.items() if entry in model.graph.entries]
    calls += [tasks[model.task]] * 2
    calls += [lambda: fenced(model.graph.select(model.task), model.inputs(TEXTS[::2]))]
    return [chance.choice(calls)]


def try_mutant(reader, number, folder, short):
    """Whether it ran. Anything but an rt.Error is raised."""
    chance = random.Random(number)
    index = chance.randrange(len(ORIGINALS[reader][: 2 if short else None]))
    path, file, data, mutate = original(reader, index, folder)
    mutant = (mutations.scramble if chance.random() < 0.1 else mutate)(data, chance)
    file.unlink()  # An earlier model may still map it.
    file.write_bytes(mutant)
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    signal.alarm(MOST_SECONDS)
    calls, ran = [], False
    precisions = ["f32"] if short else [*["f32"] * 7, "auto", "auto", "int8"]
    run = run_graph if reader == "graph" else run_model
    calls.append(lambda: calls.extend(run(path, chance, precisions)))
    for call in calls:
        try:
            call()
            ran = len(calls) > 1
        except rt.Error as error:
            ran = False
            if isinstance(error.__cause__, MemoryError):
                raise
    return ran


def work(options, folder, totals, deadline):
    """`totals` counts those refused, run and failed, and so says where to begin."""
    resource.setrlimit(resource.RLIMIT_AS, (MOST_ADDRESSES, MOST_ADDRESSES))
    faulthandler.enable(all_threads=False)
    for timer in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(timer, all_threads=False, chain=True)
    remember_code()
    remember_programs()
    for number in itertools.count(options.first + sum(totals)):
        if sum(totals) >= options.count or time.monotonic() > deadline:
            return
        try:
            ran = try_mutant(options.reader, number, folder, options.short)
        except BaseException:
            traceback.print_exc(-6)
            print(f"mutant {number} raised that", file=sys.stderr, flush=True)
            totals[2] += 1
            continue
        if (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) > MOST_RESIDENT:
            sys.exit(f"it took {peak >> 20} MiB")
        totals[ran] += 1
        if peak > MOST_RESIDENT // 2:  # What a worker remembers must not be blamed on a mutant.
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=ORIGINALS)
    limit = parser.add_mutually_exclusive_group(required=True)
    limit.add_argument("--seconds", type=float, default=np.inf)
    limit.add_argument("--count", type=int, default=sys.maxsize)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="two originals, in f32")
    options = parser.parse_args()
    os.environ |= {"GRAPHRT_CACHE_MIB": "0", "RUST_BACKTRACE": "0"}
    warnings.simplefilter("ignore")
    # A crash or a hang ends only the worker, and the next one takes up where it stopped.
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + options.seconds
    totals = context.RawArray("q", 3)
    with tempfile.TemporaryDirectory() as folder:
        while sum(totals) < options.count and time.monotonic() < deadline:
            worker = context.Process(target=work, args=(options, Path(folder), totals, deadline))
            worker.start()
            worker.join()
            if worker.exitcode:
                number = options.first + sum(totals)
                print(f"mutant {number} ended with status {worker.exitcode}", file=sys.stderr)
                totals[2] += 1
    refused, ran, failed = totals
    print(f"{options.reader}: {sum(totals)} mutants, {refused} refused, {ran} ran, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
