"""Tasks on Ray Data, for more cores than one machine has."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from graphrt.errors import Error, InputError
from graphrt.files import new_folder
from graphrt.runtime.system import available_cpus
from graphrt.tables.batch import Batch, import_parquet, match_columns, no_such_columns
from graphrt.tables.metadata import range_index
from graphrt.tables.writing import free_name, with_results
from graphrt.tasks.jobs import JOBS, items_of
from graphrt.tasks.model import Model, load

_ROWS_PER_FILE = 65536


class Apply:
    """For `Dataset.map_batches`: takes an Arrow table, and gives it with a task's results added.

    Each actor makes one, and so loads the model once, with a thread for each of its CPUs.
    """

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        task: str = "embed",
        columns: str | Sequence[str] | None = None,
        query: str | None = None,
        **options: Any,
    ) -> None:
        if task not in JOBS:
            raise InputError(f"the task must be one of {', '.join(JOBS)}, not {task!r}")
        self._job, self._query, self._options = JOBS[task], query, options
        usual = self._job.columns[query is not None :]
        self._columns = [columns] if isinstance(columns, str) else columns or usual
        most = len(self._job.columns) if task in ("tag", "rerank", "answer") else 2
        if not self._columns or not len(usual) <= len(self._columns) <= most - (query is not None):
            given = f"the columns {list(self._columns)}" + " and a query" * (query is not None)
            raise InputError(f"{task} cannot take {given}; it reads {list(self._job.columns)}")
        self.model = model if isinstance(model, Model) else load(model)
        if threads := _assigned_cpus():
            old = self.model
            self.model = Model(
                old.blueprint, old.precision, threads, old.max_length, old.loader.locks
            )

    def __call__(self, rows: Any) -> Any:
        arrow, batch = import_parquet(), Batch("row {} of a batch")
        table = arrow.table(rows)
        if (names := match_columns(self._columns, table.column_names)) is None:
            raise no_such_columns("the table", self._columns, table.column_names)
        for number, row in enumerate(table.select(list(dict.fromkeys(names))).to_pylist(), 1):
            batch.add(number, row, names)
        results = self._job.compute(self.model, items_of(batch, self._query), **self._options)
        own = {name: free_name(name, results, table.column_names) for name in table.column_names}
        return with_results(table, own, results, self._job.example(self.model), [table.schema])


def _assigned_cpus() -> int | None:
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()):
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))


def run(
    model: Model,
    arguments: dict[str, Any],
    sources: Sequence[Path],
    output: Path,
    cpus: int,
    batch_size: int,
) -> None:
    """From Parquet to a new folder of it, on the cluster at RAY_ADDRESS or else on this machine."""
    arrow = import_parquet()
    import pyarrow.dataset

    given = _survey(arrow, sources)
    # This finds most faults before a cluster starts, and fills the cache for the actors here.
    sample = Apply(model, **arguments)(given.first)
    with new_folder(output) as draft:
        if given.rows:
            _map(model, arguments, given, draft, sample.schema, cpus, batch_size)
        else:
            arrow.parquet.write_table(sample, draft / "empty.parquet")
        if (written := pyarrow.dataset.dataset(draft).count_rows()) != given.rows:
            raise InputError(
                f"{written:,} of {given.rows:,} rows arrived; every node must see {output.parent}"
            )


class _Input(NamedTuple):
    files: list[str]  # In order.
    rows: int
    first: Any  # A table of one row, in types that hold every file's.


def _survey(arrow: Any, sources: Sequence[Path]) -> _Input:
    import pyarrow.dataset

    schemas, files, rows, first = list[Any](), list[str](), 0, None
    for source in sources:
        try:
            dataset = pyarrow.dataset.dataset(source.absolute(), partitioning="hive")
            for part in dataset.get_fragments():
                files.append(part.path)
                rows += (count := part.count_rows())
                schemas.append(schema := part.physical_schema)
                for key in pyarrow.dataset.get_partition_keys(part.partition_expression):
                    if key not in schema.names:  # Ray reads a folder's key=value as a string.
                        schemas[-1] = schemas[-1].append(arrow.field(key, "string"))
                if set(schemas[-1].names) != set(schemas[0].names):  # Ray would drop some.
                    raise InputError(f"--ray needs {part.path} to have the columns of {files[0]}")
                name, _ = range_index(schema, count) or (None, None)
                if name is not None and len(sources) * len(dataset.files) > 1:
                    raise InputError(
                        f"{part.path} has its index {name!r} only as a range, which --ray cannot "
                        "join to other files; save it with to_parquet(index=True)"
                    )
            first = first or dataset.head(1)
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"cannot read {source} as Parquet: {error}") from None
    if not files:
        raise InputError(f"{sources[0]} holds no Parquet files")
    try:
        schema = arrow.unify_schemas(schemas, promote_options="permissive")
        assert first is not None
        return _Input(files, rows, first.select(schema.names).cast(schema))
    except (arrow.ArrowException, KeyError) as error:
        raise InputError(
            f"--ray needs each column to have one type in all files: {error}"
        ) from None


def _map(
    model: Model,
    arguments: dict[str, Any],
    given: _Input,
    output: Path,
    schema: Any,
    cpus: int,
    batch_size: int,
) -> None:
    ray, count = _connected(), given.rows
    # Ray's reader drops the schema's notes, and with them pandas' index and types.
    notes = {"schema": schema} if schema.metadata else {}
    try:
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        # Reading and writing would wait for ever if the actors held every CPU.
        if (actors := min(sum(node // cpus for node in nodes), (sum(nodes) - 1) // cpus)) < 1:
            raise InputError(f"the cluster has no {cpus} CPUs on one node, and one more to spare")
        ray.data.DataContext.get_current().execution_options.preserve_order = True
        size = min(batch_size, -(-count // actors))  # Whole blocks go to actors.
        rows = ray.data.read_parquet(given.files, file_extensions=None)  # Or it would skip .pq.
        rows.repartition(target_num_rows_per_block=size).map_batches(
            Apply,
            fn_constructor_args=(model,),
            fn_constructor_kwargs=arguments,
            batch_format="pyarrow",
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=min(actors, count)),
            num_cpus=cpus,
        ).write_parquet(str(output), min_rows_per_file=_ROWS_PER_FILE, **notes)
    except ray.exceptions.RayError as error:
        # Ray keeps only the text of an actor's traceback.
        ours = re.findall(r"^graphrt\.errors\.\w+: (.*)", str(error), re.MULTILINE)
        raise Error(ours[-1] if ours else f"the Ray job failed: {error}") from None
    finally:
        ray.shutdown()


def _connected() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray's listing threads race to import fsspec's HTTP module, and fail if aiohttp is missing.
    os.environ.setdefault("RAY_DATA_LIST_FILES_THREADED_NUM_WORKERS", "1")
    if not (address := os.environ.get("RAY_ADDRESS")):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system: loopback only.
    try:
        import ray.data
    except ImportError:
        raise InputError("--ray needs Ray; install graphrt's `ray` extra") from None
    local = {} if address else {"include_dashboard": False, "num_cpus": available_cpus() + 1}
    # With no dashboard, all that Ray's API server does is gather usage statistics. It asks cloud
    # metadata addresses about this machine even when those are turned off.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(address or "local", logging_level=logging.ERROR, **local)
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    return ray
