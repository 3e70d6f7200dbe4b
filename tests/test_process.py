"""Threads, forks, signals and memory."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fixtures import MODELS, TEXTS

import graphrt as rt
from graphrt.runtime import system
from graphrt.runtime.pool import Crew, Offer, Pool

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


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content + "\n")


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
        (
            "4:cpuset:/\n3:cpuacct,cpu:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
            | {"cpuset/cpuset.cpus": "0-7"},
            [2],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas_are_read(tmp_path, membership, files, quotas):
    write(tmp_path, files | {"membership": membership})
    assert list(system.cpu_quotas(tmp_path / "membership", tmp_path)) == quotas


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("", {}, float("inf")),
        ("0::/", {"memory.max": "max", "info": "MemAvailable:   3 kB\nSwapFree: 1 kB"}, 4096),
        ("0::/a/b", {"a/memory.max": "900", "a/memory.stat": "anon 200\nfile 500"}, 700),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "900", "memory/memory.stat": "rss 1\ntotal_rss 300"},
            600,
        ),
    ],
)
def test_free_memory_counts_the_host_and_the_container(tmp_path, membership, files, free):
    write(tmp_path, files | {"membership": membership})
    assert system.free_memory(tmp_path / "membership", tmp_path, tmp_path / "info") == free


class Panic(BaseException):
    pass


@pytest.mark.parametrize("kind", [Panic, SystemExit, KeyboardInterrupt, MemoryError])
def test_what_a_helper_raises_reaches_the_caller_and_the_pool_lives_on(kind):
    pool, both = Pool(), threading.Barrier(2, timeout=60)

    def meet(item, crew):
        both.wait()
        if item and threading.current_thread().name == "graphrt":
            raise kind
        return item

    with ThreadPoolExecutor(1) as caller:
        assert isinstance(caller.submit(pool.map, meet, [1, 1], 2).exception(60), kind)
    assert pool.map(meet, [0, 0], 2) == [0, 0]


def test_what_a_helper_raises_while_sharing_a_job_reaches_its_owner():
    def fail(_):
        raise Panic

    pool, offer, both = Pool(), Offer(Crew(2), fail), threading.Barrier(2, timeout=60)
    pool.post(offer)
    assert sorted(pool.map(lambda *_: both.wait(), [0, 0], 2)) == [0, 1]  # So it has moved on.
    with pytest.raises(Panic):
        pool.withdraw(offer)


@pytest.mark.parametrize("kind", [RuntimeError, MemoryError])
def test_a_caller_works_alone_if_no_thread_can_start(monkeypatch, kind):
    def refuse(_):
        raise kind

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert Pool().map(lambda item, _: -item, [1, 2, 3], 4) == [-1, -2, -3]


@linux
def test_a_ban_on_executable_memory_gives_one_line():
    script = """
        import ctypes, sys
        if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE
            sys.exit(77)
        from graphrt.cli.main import main
        main()
    """
    command = [sys.executable, "-c", textwrap.dedent(script), "embed", "-m", MODELS / "bert"]
    done = subprocess.run([*command, "-p", "a"], capture_output=True, text=True, input="")
    if done.returncode == 77:
        pytest.skip("this kernel cannot ban it")
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "MemoryDenyWriteExecute" in done.stderr


@pytest.mark.parametrize(("quotas", "threads"), [([], 6), ([8, 2.5], 3), ([0.1], 1)])
def test_threads_follow_affinity_and_quota(monkeypatch, quotas, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(system, "cpu_quotas", lambda: quotas)
    assert rt.load(MODELS / "bert").threads == threads


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
