"""Threads, forks, signals and memory."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fixtures import MODELS, TEXTS

import graphrt as rt
from graphrt.runtime import system

pytestmark = pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning")
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")


def start(script):
    prelude = f"""
        import os, numpy as np, graphrt as rt
        folder = {str(MODELS / "bert")!r}
        model = rt.load(folder, threads=2)
        texts = ["the cat " * (n % 20) for n in range(400)]
        expected = model.embed(texts)
    """
    code = textwrap.dedent(prelude) + textwrap.dedent(script)
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


def finish(process):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output.split()


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [1.5]),
        ("0::/seen/from/the/host", {"cpu.max": "300000 100000"}, [3]),
        (
            "4:memory:/x\n3:cpu,cpuacct:/x",
            {
                "cpu,cpuacct/x/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/x/cpu.cfs_period_us": "100000",
            },
            [0.5],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas_are_read(tmp_path, membership, files, quotas):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert list(system.cpu_quotas(tmp_path / "membership", tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "threads"), [([], 6), ([8, 2.5], 3), ([0.1], 1)])
def test_threads_follow_affinity_and_quota(monkeypatch, quotas, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(system, "cpu_quotas", lambda: quotas)
    assert rt.load(MODELS / "bert").threads == threads


def test_threads_share_models_from_their_first_call():
    names = ["bert", "roberta-classifier"]
    expected = [rt.load(MODELS / name, threads=1).embed(TEXTS * 9) for name in names]
    models = [
        rt.load(MODELS / name, threads=threads) for name, threads in zip(names, (2, 5), strict=True)
    ]

    def check(n):
        count = 1 + n % len(expected[0])
        vectors = models[n % 2].embed((TEXTS * 9)[:count])
        np.testing.assert_array_equal(vectors, expected[n % 2][:count])

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(check, range(600)))


def test_idle_helpers_use_no_cpu():
    rt.load(MODELS / "bert", threads=4).embed(TEXTS * 20)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.05


@linux
def test_a_forked_child_works_even_if_the_parent_was_busy():
    script = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        busy = threading.Thread(target=lambda: [model.embed(texts) for _ in range(40)])
        busy.start()
        for _ in range(5):
            if not os.fork():
                same = (model.embed(texts) == expected).all() and threading.active_count() == 2
                os._exit(0 if same and len(model.hidden_states("a")) == 3 else 1)
            print(os.wait()[1])
        busy.join()
    """
    assert finish(start(script)) == ["0"] * 5


@linux
def test_ctrl_c_stops_a_long_call_and_the_next_one_works():
    process = start("""
        try:
            print("started", flush=True)
            model.embed(["the cat " * 20] * 5_000_000, dimensions=1)
        except KeyboardInterrupt:
            print("interrupted", np.array_equal(model.embed(texts), expected))
    """)
    assert process.stdout.readline() == "started\n"
    time.sleep(5)
    process.send_signal(signal.SIGINT)
    assert finish(process) == ["interrupted", "True"]


@linux
def test_memory_levels_off_over_varied_lengths_and_repeated_loads():
    script = """
        for round in range(3):
            for load in range(8):
                model = rt.load(folder)
                for count in range(1, 400, 13):
                    model.embed(texts[load:count])
            print(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE"))
    """
    _, second, third = map(int, finish(start(script)))
    assert third - second < 6 << 20


def test_programs_may_be_freed_by_the_cycle_collector(monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "7")  # Makes glibc spoil freed memory at once.
    script = """
        import gc
        for width in range(1, 30):
            g = rt.Graph()
            g.output("y", rt.ops.soft_max(g.input("x", ("n", width))))
            cycle = [rt.compile(g)]
            cycle.append(cycle)
        del cycle
        print(gc.collect() > 0, (model.embed(texts) == expected).all())
    """
    assert finish(start(script)) == ["True", "True"]
