"""One graph's way through the compiler. Each stage is worked out when it is first asked for."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from graphrt.codegen.kernels import define_kernel
from graphrt.drawing.graphviz import dot
from graphrt.drawing.page import embedded, page
from graphrt.errors import InputError
from graphrt.explain import FORMATS, pictures
from graphrt.explain.check import Check, check
from graphrt.explain.profile import Profile, Traced, profile
from graphrt.explain.steps import Schedule
from graphrt.files import writing
from graphrt.graph import saved
from graphrt.graph.graph import Graph, check_graph
from graphrt.graph.op import Array
from graphrt.graph.picture import node_boxes
from graphrt.graph.signature import Signature
from graphrt.graph.text import as_data, describe
from graphrt.passes.pipeline import GENERAL, all_passes
from graphrt.runtime.compiler import make_image, schedule
from graphrt.runtime.loader import LOADING, Loader
from graphrt.simd.module import Module
from graphrt.tasks.model import Model


class Inspection:
    """For a model, `inputs` are texts; for a graph, a dict of inputs or a list of them."""

    def __init__(self, subject: Model | Graph, entry: str | None = None, **options: Any) -> None:
        self.model = subject if isinstance(subject, Model) else None
        whole = self.model.graph if self.model else check_graph(subject)
        if self.model and options:
            raise InputError(f"a model has its own {min(options)}; give that to rt.load")
        self.loader = self.model.loader if self.model else Loader.of(**options)
        self._asked = whole.select(entry) if entry else whole
        if self.model:
            entry = entry or self.model.task
        self.graph = whole.select(entry)
        self._entry = entry
        name = entry or "graph"
        if self.model:  # Without its folders, as pages get passed round.
            name = f"{Path(self.model.blueprint.name).name}: {entry}"
        self.title = f"{name}, {self.loader.precision} on {self.loader.target.name}"
        self.stages = ["built", *all_passes(self.loader.precision, self.loader.target), "scheduled"]
        self._graphs = [self.graph]

    def __repr__(self) -> str:
        return f"<graphrt inspection of {self.title}>"

    def _repr_html_(self) -> str:
        return embedded(self.page())

    # Stages

    def stage(self, name: str) -> Graph:
        """The graph as built, or after a pass. `rt.interpret` runs any of them."""
        if name not in self.stages:
            raise InputError(f"there is no stage {name!r}; the stages are {', '.join(self.stages)}")
        wanted = self.stages[1 : min(self.stages.index(name) + 1, len(self.stages) - 1)]
        for each in wanted[len(self._graphs) - 1 :]:
            self._graphs.append((GENERAL.get(each) or self._passes[each])(self._graphs[-1]))
        if self._entry:
            self._graphs[len(wanted)].entries = {self._entry: tuple(self.graph.outputs)}
        return self._graphs[len(wanted)]

    @cached_property
    def _passes(self) -> Mapping[str, Any]:
        with LOADING:
            self._verify()
            self.loader.foreign_code(self.graph)
            calibrations = self.loader.calibrations(self.graph)
        return all_passes(self.loader.precision, self.loader.target, calibrations)

    @cached_property
    def schedule(self) -> Schedule:
        graph = self.stage("scheduled")
        return Schedule(graph, schedule(graph, self.loader.precision, self.loader.target))

    def dump(self, stage: str = "built", format: str = "text") -> str:
        """A stage as "text", "dot", "json" or "html"."""
        graph, scheduled = self._shown(stage), stage == "scheduled"
        match format:
            case "text":
                return str(self.schedule) if scheduled else describe(graph, origins=True)
            case "dot" if scheduled:
                return dot(pictures.step_boxes(self.schedule))
            case "dot":
                return dot(list(node_boxes(graph, constants=True).values()))
            case "json":
                return json.dumps(self._data(stage))
            case "html":
                return self.page(stage=stage)
        raise InputError(f"format must be text, dot, json or html, not {format!r}")

    def save(self, path: str | os.PathLike[str], stage: str = "built") -> None:
        """Write a stage in the format that the file's suffix names."""
        if (format := FORMATS.get(Path(path).suffix.lower())) is None:
            raise InputError(f"cannot write {path}; the suffix must be one of {', '.join(FORMATS)}")
        if format != "msgpack":
            text = self.dump(stage, format)
            with writing(path) as file:
                file.write(f"{text}\n".encode(errors="backslashreplace"))
            return
        self._verify()
        if stage in ("built", *GENERAL):
            saved.save(self._shown(stage), path)
        else:
            # Packed forms suit one CPU and one release, so what loads is the graph before them.
            saved.save(self.stage(list(GENERAL)[-1]), path, stage=self._data(stage))

    def page(self, inputs: Any = None, stage: str = "built") -> str:
        """HTML, with times for these inputs. Without them, a model uses built-in text."""
        shown = self.stage("built" if stage == "scheduled" else stage)
        timed = self.profile(inputs) if self.model or inputs is not None else None
        steps = pictures.step_boxes(self.schedule, timed)
        nodes = pictures.linked(self._graphs[self._graphs.index(shown) :], self.schedule, steps)
        notes = [*([f"Times are for {timed.summary}."] if timed else []), *self.attention()]
        views = {"As built" if shown is self.graph else f"After {stage}": nodes, "Kernels": steps}
        return page(self.title, views, pictures.arena_charts(self.schedule), notes)

    def _shown(self, stage: str) -> Graph:
        return self._asked if stage == "built" else self.stage(stage)

    def _data(self, stage: str) -> dict[str, Any]:
        data = {"stage": stage} | as_data(self._shown(stage))
        return data | self.schedule.as_data() if stage == "scheduled" else data

    # Kernels

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(self.schedule.kernels))

    def llvm(self, kernel: str) -> str:
        """A kernel and the loops that it calls, as LLVM IR after optimising."""
        with LOADING, self._module(kernel).optimised() as (_, module):
            return str(module)

    def assembly(self, kernel: str) -> str:
        with LOADING:
            return self._module(kernel).assembly()

    def _module(self, kernel: str) -> Module:
        if kernel not in self.kernels:
            raise InputError(f"there is no kernel {kernel!r}; they are {', '.join(self.kernels)}")
        group = self.schedule.groups[self.schedule.kernels.index(kernel)]
        module = Module(self.loader.target)
        define_kernel(module, kernel, group, Signature.of(self.graph).lengths, public=True)
        return module

    def attention(self) -> list[str]:
        """For each attention, or product that might have been one: that it fused, or why not."""
        verdicts = Counter(filter(None, map(self.schedule.verdict, self.schedule.groups)))
        return [verdict + f" ({count} times)" * (count > 1) for verdict, count in verdicts.items()]

    # Running

    def profile(self, inputs: Any = None) -> Profile:
        """Time each kernel. Without inputs, a model uses built-in text."""
        return profile(self._traced, self.schedule, self._batch(inputs), self.loader.threads)

    def check(self, inputs: Any = None, tolerance: float | None = None) -> Check:
        """Compare compiled with interpreted, node by node."""
        return check(self.graph, self.loader, self._batch(inputs), tolerance)

    @cached_property
    def _traced(self) -> Traced:
        signature, arrays = Signature.of(self.graph), dict[str, Array]()
        with LOADING:
            image = make_image(self.schedule.plan, signature, self.loader.target, arrays)
            return Traced(image, signature, arrays, len(self.schedule.groups))

    def _batch(self, inputs: Any) -> list[Mapping[str, Any]]:
        self._verify()
        batch: Any
        if self.model:
            batch = self.model.samples() if inputs is None else self.model.inputs(inputs)
        else:
            batch = [inputs] if isinstance(inputs, Mapping) else inputs
        if not isinstance(batch, list) or not batch:
            raise InputError(f"give {'a text' if self.model else 'a dict of inputs'}, or a list")
        return list(batch)

    def _verify(self) -> None:
        if self.model:
            self.model.blueprint.verify()
        self.loader.verify()
