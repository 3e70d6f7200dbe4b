"""Bulk work from the command line: people's files in, and whole files out."""

import csv
import io
import json
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import MODELS, reference
from test_tasks import ANSWERS, FAMILIES, RESULTS

WANTED = reference("bert")
EMBED = ["embed", "-m", WANTED.model, "--precision", "f32"]
CLASSIFY = ["classify", "-m", MODELS / "bert-classifier", "--precision", "f32"]
RERANK = ["rerank", "-m", MODELS / "cross-encoder", "--precision", "f32", "-q", "the cat"]
GENERATE = ["generate", "-m", MODELS.with_name("decoders") / "llama", "--precision", "f32", "-n", 1]
PICKS = [0, 3, 8, 1]  # One has a comma and one a line break; the last is empty.
ROWS = [{"id": str(n), "text": WANTED.texts[n]} for n in PICKS]
VECTORS = WANTED.embeddings[PICKS]


def table(delimiter=",", header=("id", "text"), before="", between="", **options):
    lines = []
    for row in [header, *(row.values() for row in ROWS)]:
        csv.writer(line := io.StringIO(), delimiter=delimiter, **options).writerow(row)
        lines.append(line.getvalue())
    return before + between.join(lines)


def records(text):
    return [json.loads(line) for line in text.split("\n") if line]


SAVED = {
    "plain.csv": table(lineterminator="\n"),
    "excel.CSV": table(before="\ufeff"),
    "semicolons.csv": table(";", quoting=csv.QUOTE_ALL),
    "hinted.csv": table(";", before="sep=;\r\n"),
    "titled.csv": table(before="Our texts; spring\r\n,\r\n", between=",\r\n"),
    "titled_alike.csv": table(before="Text\r\n"),
    "prefaced.csv": table(before="Exported by,Bob\r\n\r\n"),
    "shouted.tsv": table("\t", header=("id", " TEXT ", "")),
    "rows.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(run, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    status, output, _ = run(*EMBED, "-f", name, "--json", "--batch-size", 3)
    rows = records(output)
    assert not status and [list(row.values())[:2] for row in rows] == [[*x.values()] for x in ROWS]
    np.testing.assert_allclose([row["embedding"] for row in rows], VECTORS, atol=1e-5)


def test_spaces_after_every_delimiter_are_no_part_of_the_cells(run):
    output = run(*EMBED, "--json", "--input-format", "csv", stdin=b'id, text\n1, "a, b"\n2, c\n')[1]
    assert [row["text"] for row in records(output)] == ["a, b", "c"]


def test_one_column_may_have_unquoted_commas_and_tabs_may_have_bare_quotes(run):
    output = run(*EMBED, "--json", "--input-format", "csv", stdin=b'text\na, b; c\n"d ""e"""\n')[1]
    assert [row["text"] for row in records(output)] == ["a, b; c", 'd "e"']
    output = run(*EMBED, "--json", "--input-format", "tabs", stdin=b'n\ttext\n1\t"a" b\n2\t"c\n')[1]
    assert [row["text"] for row in records(output)] == ['"a" b', '"c']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            b"id,review\n1,a\n",
            "no column 'text'; choose with --column from ['id', 'review']",
        ),
        ("a.csv", b"1,a\n2,text\n3,b\n", "no column 'text'"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "line 4 of a.csv has 3 cells"),
        ("a.csv", b"id,text,n\n1,a\nb,2\n", "line 2 of a.csv has 2 cells"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3 of a.csv has a stray quote"),
        ("a.csv", b"id,text\n1,a\nid,text\n", "line 3 of a.csv repeats the header"),
        ("a.csv", b"n,text,n\n1,a,2\n", "two columns called 'n'"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2 of a.csv is not UTF-8"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\t5"\n', "line 2 of a.tsv has a stray quote"),
        ("a.csv", b"review\ngood\nbad\ntext\nfine\n", "the lines above that look like rows"),
        ("a.csv", b"", "has no header"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": null}', "line 3 of a.jsonl has null"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"', "line 2 of a.jsonl is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 of a.jsonl has no column"),
        ("a.jsonl", b'"a"\n"b"\n"c"\n"\\ud800"', "line 4 of a.jsonl has a lone surrogate"),
        ("a.parquet", b"PAR1 cut", "cannot read a.parquet as Parquet"),
        ("a.xlsx", b"PK", "save a.xlsx as CSV"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_harmed(run, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "kept.npy").write_text("precious")
    status, _, errors = run(*EMBED, "-f", name, "-o", "kept.npy", "--batch-size", 2)
    assert status == 1 and message in errors.splitlines()[-1]
    assert (tmp_path / "kept.npy").read_text() == "precious"
    assert {path.name for path in tmp_path.iterdir()} == {name, "kept.npy"}


def test_every_output_holds_the_same_rows(run, tmp_path):
    moments = pa.array([1, 2, 3, 2**60], pa.timestamp("ns"))
    given = pa.Table.from_pylist(ROWS).append_column("when", moments)
    pq.write_table(given, tmp_path / "in.parquet")
    for suffix in ("npy", "jsonl", "csv", "parquet"):
        assert not run(*EMBED, "-f", "in.parquet", "-o", f"out.{suffix}", "--batch-size", 3)[0]
    vectors = np.load(tmp_path / "out.npy")
    np.testing.assert_allclose(vectors, VECTORS, atol=1e-5)
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.drop_columns("embedding") == given
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        cells = list(csv.DictReader(file))
    lines = records((tmp_path / "out.jsonl").read_text(encoding="utf-8"))
    assert (
        [row["text"] for row in cells]
        == [row["text"] for row in lines]
        == given["text"].to_pylist()
    )
    assert cells[0]["when"] == lines[0]["when"] == "1970-01-01 00:00:00.000000001"
    for found in (
        written["embedding"].to_pylist(),
        [json.loads(row["embedding"]) for row in cells],
        [row["embedding"] for row in lines],
    ):
        np.testing.assert_array_equal(np.float32(found), vectors)


def test_late_fields_and_clashing_names_are_kept(run, tmp_path):
    rows = [{"text": "a", "label": 1, "n": None}, {"text": "b", "label": 0.5, "n": 2, "late": "x"}]
    content = "\n".join(map(json.dumps, rows)).encode()
    (tmp_path / "in.jsonl").write_bytes(content)
    assert (
        "kept as 'input_label'"
        in run(*CLASSIFY, "-f", "in.jsonl", "-o", "o.parquet", "--batch-size", 1)[2]
    )
    written = pq.read_table(tmp_path / "o.parquet").to_pydict()
    assert [written[x] for x in ("input_label", "n", "late")] == [[1, 0.5], [None, 2], [None, "x"]]
    assert set(written["label"]) <= set(reference("bert-classifier").labels)
    piped = run(
        *CLASSIFY, "--input-format", "jsonl", "-o", "o.csv", "--batch-size", 1, stdin=content
    )
    assert "line 2 of standard input has a new field 'late'" in piped[2]
    assert not (tmp_path / "o.csv").exists()


def test_text_stays_text_in_a_spreadsheet(run, tmp_path):
    sly = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =1", "\t1"]
    rows = [{"text": text, "=name": "-1.5", "n": -2} for text in sly]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run(*CLASSIFY, "-f", "in.jsonl", "-o", "out.csv")
    header, *cells = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[1] == "'=name"
    assert [row[:3] for row in cells] == [[f"'{text}", "-1.5", "-2"] for text in sly]


def test_no_rows_give_an_empty_file_of_the_right_shape(run, tmp_path):
    for suffix in ("npy", "parquet", "csv"):
        assert "no texts" in run(*EMBED, "-o", f"out.{suffix}", stdin=b"\n")[2]
    assert np.load(tmp_path / "out.npy").shape == (0, VECTORS.shape[1])
    assert pq.read_table(tmp_path / "out.parquet").column_names == ["embedding"]


def test_pairs_come_from_two_columns(run, tmp_path):
    wanted = reference("bert-classifier")
    pairs = wanted.items[len(wanted.texts) :]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"b": b, "a": a}) for a, b in pairs))
    _, output, errors = run(*CLASSIFY, "-f", "in.jsonl", "--column", "a", "--column", "B", "--json")
    scores = [list(row["scores"].values()) for row in records(output)]
    np.testing.assert_allclose(scores, wanted.scores[len(wanted.texts) :], atol=1e-5)
    assert errors.splitlines() == [
        "graphrt: 1 of 4 rows had an empty text; the first is line 2 of in.jsonl",
        "graphrt: cut 2 of 4 texts to max_length, 48 tokens",
    ]


def test_rerank(run, tmp_path):
    name, _, scores = RESULTS["cross_encoders"][0]
    command, pairs = ["rerank", "-m", MODELS / name, "--precision", "f32"], WANTED.items[-4:]
    pq.write_table(
        pa.table(list(zip(*pairs, strict=True)), ["query", "text"]), tmp_path / "in.parquet"
    )
    rows = records(run(*command, "-f", "in.parquet", "--json")[1])
    assert [row["score"] for row in rows] == pytest.approx(scores, abs=1e-5)
    ranked = [*command, "-f", "in.parquet", "-q", pairs[0][0], "--batch-size", 3]
    every = records(run(*ranked, "--json")[1])
    assert [row["score"] for row in every] == sorted((row["score"] for row in every), reverse=True)
    assert all(row["text"] == pairs[row["index"]][1] for row in every) and len(every) == 4
    run(*ranked, "--top-k", 2, "-o", "best.parquet")
    assert pq.read_table(tmp_path / "best.parquet").to_pylist() == every[:2]


def test_tag_answer_and_fill_mask(run, tmp_path):
    def command(task):
        return task.replace("_", "-"), "-m", FAMILIES / f"bert.{task}", "--precision", "f32"

    text, wanted = RESULTS["tiny"]["bert.tag"][0]
    run(*command("tag"), "-p", "", "-p", text, "-o", "out.parquet")
    empty, found = pq.read_table(tmp_path / "out.parquet")["entities"].to_pylist()
    assert not empty and [[x["label"], x["start"], x["end"]] for x in found] == [
        x[:3] for x in wanted
    ]

    question, context, wanted = ANSWERS["bert.answer"][1]
    asked = [*command("answer"), "-q", question, "--input-format", "document"]
    assert run(*asked, stdin=context.encode())[1] == f"{wanted['answer']}\t{wanted['score']:.4f}\n"
    assert "give -q" in run(*command("answer"), "-p", context)[2]

    text, wanted = RESULTS["tiny"]["bert.fill_mask"][0]
    (row,) = records(run(*command("fill_mask"), "-p", text, "--top-k", 3, "--json")[1])
    assert [[x["token"] for x in mask] for mask in row["masks"]] == [
        [t for t, _ in m] for m in wanted
    ]
    assert (
        "line 3 of standard input: it has no mask"
        in run(*command("fill_mask"), stdin=b"[MASK]\n\na")[2]
    )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(run, tmp_path):
    peaks = []
    for count in (1, 1_000, 8_000):
        (tmp_path / "in.csv").write_text("text,more\n" + f"the cat,{'x' * 200}\n" * count)
        tracemalloc.start()
        run(*EMBED, "-f", "in.csv", "-o", "out.jsonl", "--batch-size", 100)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_run_leaves_the_old_file_and_no_other(tmp_path, stop):
    (tmp_path / "out.jsonl").write_text("precious")
    command = [
        sys.executable,
        "-m",
        "graphrt",
        *EMBED,
        "--batch-size",
        "1",
        "-o",
        tmp_path / "out.jsonl",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"the cat\n")
        process.stdin.flush()
        while process.poll() is None and not any(x.stat().st_size for x in tmp_path.glob(".*/*")):
            time.sleep(0.05)
        process.send_signal(stop)
        assert process.wait() == 130
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("out.jsonl", "precious")
    ]


def test_the_shell_cannot_make_a_file_both_input_and_output(tmp_path):
    (path := tmp_path / "a.txt").write_text("the cat\n")
    command = [sys.executable, "-m", "graphrt", *EMBED]
    with path.open() as reading, path.open("a") as appending:
        assert subprocess.run([*command, "-o", path], stdin=reading).returncode == 2
        assert subprocess.run([*command, "-f", path], stdout=appending).returncode == 2
    assert path.read_text() == "the cat\n"


def test_a_row_that_a_task_would_refuse_is_found_before_any_is_written(run, tmp_path):
    (tmp_path / "in.csv").write_text("question,context\n" + "a,b\n" * 5 + "a,\n")
    model = FAMILIES / "bert.answer"
    _, output, errors = run("answer", "-m", model, "-f", "in.csv", "--batch-size", 1)
    assert not output and "line 7 of in.csv: the context is empty" in errors


def test_values_that_an_output_cannot_hold(run):
    given = [*EMBED, "--input-format", "jsonl"]
    output = run(*given, "--json", stdin=b'{"text": "NaN", "x": [NaN, -Infinity, "NaN"]}')[1]
    assert output.startswith('{"text": "NaN", "x": [null, null, "NaN"], ')
    for rows in (b'{"text": "a", "x": {}}', b'{"text": "a", "x": 1.5}\n{"text": "a", "x": true}'):
        assert "do not fit in Parquet" in run(*given, "-o", "out.parquet", stdin=rows)[2]


def test_several_files_are_read_in_order_each_in_its_format(run, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo")
    (tmp_path / "b.csv").write_text("id,text\n7,three\n")
    schema = pa.schema([("text", "large_string"), pa.field("n", "int8", nullable=False)])
    pq.write_table(pa.table([["four"], [4]], schema=schema), tmp_path / "c.parquet")
    files = ["-f", "a.txt", "-f", "b.csv", "-f", "-", "-f", "c.parquet"]
    assert not run(*CLASSIFY, *files, "-o", "out.parquet", stdin=b"piped")[0]
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert written["text"] == ["one", "two", "three", "piped", "four"]
    assert (written["id"], written["n"]) == ([None, None, "7", None, None], [None] * 4 + [4])
    assert "is the input" in run(*CLASSIFY, *files, "-o", "b.csv")[2]
    rows = records(run(*GENERATE, "-f", "a.txt", "-f", "b.csv", "--json")[1])
    assert [row["text"] for row in rows] == ["one\ntwo", "three"]


@pytest.mark.parametrize(
    ("content", "form"),
    [
        ('\ufeff\n{"text": "a"}\n{"text": "b"}\n', "jsonl"),
        ('{"body": "a"}', "jsonl"),
        ('[\n  {\n    "text": "a"\n  }\n]', "jsonl"),
        (table(), "csv"),
        (table(";", quoting=csv.QUOTE_ALL), "csv"),
        (table("\t"), "tsv"),
        ("Name,Comment\nAnn,Loved it\nBob,Awful\n", "csv"),
        ("review_id,review_text\nr1,Fine\n", "csv"),
        ("premise\thypothesis\nA cat sat\tIt rests\n", "tsv"),
        ("review\nLoved it\n", "csv"),
        ("id,text\n", "csv"),
        ("text\nthe cat\n", "csv"),
        (",Review Text,Stars\n0,Fine,3\n1,Dull,1\n", "csv"),
        ('review,sentiment\n"Fine, I think.",good\n', "csv"),
        ("id, text\n1, the cat\n", "csv"),
    ],
)
def test_a_piped_table_is_not_taken_for_text(run, content, form):
    for command in (CLASSIFY, GENERATE):
        status, output, errors = run(*command, stdin=content.encode())
        assert (status, output) == (1, "") and f"give --input-format {form}," in errors
    assert not run(*CLASSIFY, "--input-format", "lines", stdin=content.encode())[0]


def test_a_table_under_a_title_is_refused_as_lines_but_may_be_quoted_in_a_document(run):
    content = b"Our texts\r\n,\r\nid,text\n1,good\n"
    assert "give --input-format csv," in run(*CLASSIFY, stdin=content)[2]
    assert not run(*GENERATE, stdin=content)[0]


def test_other_columns_are_not_altered(run, tmp_path):
    waits = pa.array([90, None], pa.duration("s"))
    pq.write_table(pa.table({"text": ["a", "b"], "wait": waits}), tmp_path / "in.parquet")
    rows = records(run(*CLASSIFY, "-f", "in.parquet", "--json")[1])
    assert [row["wait"] for row in rows] == ["90 s", None]
    (tmp_path / "in.jsonl").write_text(
        '{"text":"a","m":[{"x":true}]}\n{"text":"b","m":[{"x":1.5}]}'
    )
    assert "numbers and booleans" in run(*CLASSIFY, "-f", "in.jsonl", "-o", "out.parquet")[2]


@pytest.mark.parametrize(
    "content",
    [
        "Well, yes, it was fine\nNo, no, it was not\n",
        "Call, text, or write\nRed, green, and blue\n",
        "call,text,write\nany time you like\n",
        "red,green,blue\ncat,dog,fish\n",
        "It costs 1,000\nIt weighs 2,500\nIt holds 3,250\n",
        "About 1,000\nAbout 2,500\n",
        "{name} is here, {too}\n",
        '{"unfinished": is not JSON}\n',
        "{}\n[1]\n",
        "text\n",
        "text\nimage\nsound\n",
        "Good morning\tBonjour\nThank you\tMerci\n",
        'First things\n{"text": "later"}\n',
    ],
)
def test_prose_with_commas_or_braces_is_text(run, content):
    _, output, errors = run(*CLASSIFY, "--json", stdin=content.encode())
    assert [row["text"] for row in records(output)] == content.splitlines() and not errors


def test_a_ranked_text_leads_back_to_its_line(run, tmp_path):
    lines = ["", "a", "", " ", "the cat", "", "b", "", "sat"]
    (tmp_path / "a.txt").write_text("".join(f"{line}\n" for line in lines[:6]))
    (tmp_path / "b.jsonl").write_text('"b"\n\n"sat"')
    output = run(*RERANK, "-f", "a.txt", "-f", "b.jsonl", "--batch-size", 1)[1]
    found = {int(n): text for _, n, text in (line.split("\t") for line in output.splitlines())}
    assert found == {n: line for n, line in enumerate(lines) if line.strip()}


@pytest.mark.parametrize("source", ["in.csv", "in.parquet", "-"])
def test_a_table_with_no_rows_keeps_its_columns(run, tmp_path, source):
    (tmp_path / "in.csv").write_text("id,text\n")
    schema = pa.schema({"id": "int8" if source == "in.parquet" else "string", "text": "string"})
    pq.write_table(schema.empty_table(), tmp_path / "in.parquet")
    given = ["-f", source, *["--input-format", "csv"] * (source == "-")]
    for command, results in [
        (EMBED, ["embedding"]),
        (RERANK, ["index", "score"]),
        (GENERATE, ["completion", "prompt_tokens", "tokens", "reason"]),
    ]:
        for output in ("out.csv", "out.parquet"):
            assert not run(*command, *given, "-o", output, stdin=b"id,text\n")[0]
        names = ["id", "text", *results]
        assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [names]
        written = pq.read_table(tmp_path / "out.parquet")
        assert written.column_names == names and written.select([0, 1]) == schema.empty_table()


def frame(index):
    columns = {
        "text": ["the cat", "a", "sat on"],
        "big": pd.array([2**53 + 1, None, 0], "Int64"),
        "score": pd.array([None, 1, 2], "UInt8"),
        "flag": pd.array([True, None, False], "boolean"),
        "kind": pd.Categorical(["b", "a", "b"], ["b", "a"], ordered=True),
        "when": pd.date_range("2020-01-01", periods=3, tz="Europe/Paris"),
        "month": pd.period_range("2020-01", periods=3, freq="M"),
    }
    return pd.DataFrame(columns).set_axis(index)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.RangeIndex(7, -5, -4),
        pd.RangeIndex(1, 4, name="id"),
        pd.Index([7, 3, 5]),
        pd.Index(["x", "y", "z"], name="index"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["group", None]),
    ],
)
@pytest.mark.sampled(3)
def test_pandas_reads_back_its_index_and_types(run, tmp_path, index):
    def check(command, *files, order=lambda found: slice(None)):
        assert not run(*command, *files, "-o", "out.parquet", "--batch-size", 2)[0]
        found = pd.read_parquet(tmp_path / "out.parquet")
        wanted = given.iloc[order(found)].rename(columns={"score": "input_score"})
        pd.testing.assert_frame_equal(found.iloc[:, : len(given.columns)], wanted)
        assert found["score"].dtype == float and found.attrs == {"source": "a survey"}

    (given := frame(index)).attrs["source"] = "a survey"
    for name, part in {"all": given, "head": given.iloc[:2], "tail": given.iloc[2:]}.items():
        part.to_parquet(tmp_path / f"{name}.parquet")
    check(CLASSIFY, "-f", "all.parquet")
    check(CLASSIFY, "-f", "head.parquet", "-f", "tail.parquet")
    check([*RERANK, "--top-k", 2], "-f", "all.parquet", order=lambda found: list(found["index"]))


@pytest.mark.parametrize("other", ["gaps.parquet", "lines.txt"])
@pytest.mark.parametrize("order", [1, -1])
def test_whole_numbers_stay_exact_when_another_file_leaves_gaps(run, tmp_path, other, order):
    pd.DataFrame({"text": ["a"], "id": [2**53 + 1]}).to_parquet(tmp_path / "plain.parquet")
    gaps = pd.DataFrame({"text": ["b"], "id": pd.array([None], "Int64")})
    gaps.to_parquet(tmp_path / "gaps.parquet")
    (tmp_path / "lines.txt").write_text('{"not": "a table"}\n')
    first, second = ["plain.parquet", other][::order]
    assert not run(*EMBED, "-f", first, "-f", second, "-o", "out.parquet")[0]
    assert pd.read_parquet(tmp_path / "out.parquet")["id"].tolist()[::order] == [2**53 + 1, pd.NA]


def test_an_index_with_a_name_is_a_column_and_numbered_columns_still_read(run, tmp_path):
    pd.DataFrame({0: ["a", "b"]}, pd.RangeIndex(5, 7, name="id")).to_parquet(tmp_path / "in.pq")
    command = [*EMBED, "-f", "in.pq", "--column", 0]
    assert [row["id"] for row in records(run(*command, "--json")[1])] == [5, 6]
    run(*command, "-o", "out.pq")
    assert list(pd.read_parquet(tmp_path / "out.pq")) == ["0", "embedding"]


def test_notes_that_would_hide_the_results_are_not_carried(run, tmp_path):
    notes = {
        b"licence": b"MIT",
        b"org.apache.spark.sql.parquet.row.metadata": b"{}",
        b"pandas": b"[",
    }
    pq.write_table(pa.table({"text": ["a"]}, metadata=notes), tmp_path / "in.parquet")
    run(*EMBED, "-f", "in.parquet", "-o", "out.parquet")
    assert pq.read_schema(tmp_path / "out.parquet").metadata == {b"licence": b"MIT"}
