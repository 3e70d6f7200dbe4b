"""A schedule as boxes and charts, and the links between it and the graph that it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphrt.drawing.boxes import Bar, Box, Chart, Fact
from graphrt.explain.lineage import heirs
from graphrt.explain.profile import Profile
from graphrt.explain.steps import Schedule, describe_zone, gist
from graphrt.graph.graph import Graph
from graphrt.graph.picture import node_boxes
from graphrt.graph.sources import Input
from graphrt.graph.tensor import Tensor
from graphrt.graph.text import stored_in
from graphrt.passes.groups import home, is_shared

_KINDS = {"rows": "row", "dense": "product", "product": "product", "attention": "attention"}


def step_boxes(schedule: Schedule, profile: Profile | None = None) -> list[Box]:
    writers = {x: n for n, group in enumerate(schedule.groups) for x in group.outputs}
    boxes = []
    for number, (group, kernel) in enumerate(zip(schedule.groups, schedule.kernels, strict=True)):
        lines = [f"step {number}: {kernel}", gist(group), str(group.outputs[0].type)]
        box = Box(f"s{number}", lines, _KINDS[group.template], [], kernel)
        if profile:
            step = profile.steps[number]
            box.share = step.share
            box.lines.append(f"{step.seconds * 1e6:,.0f} µs, {step.share:.1%}")
            speed = f"{step.gops:,.0f} GOP/s, {step.gbs:,.1f} GB/s"
            box.facts += [Fact("time", box.lines[-1]), Fact("speed", speed)]
        if verdict := schedule.verdict(group):
            box.facts.append(Fact("attention", verdict))
        box.facts.append(Fact("ops", ", ".join(node.op.name for node in group.nodes)))
        for x in (x for x in group.operands if not is_shared(x)):
            writer = writers.get(home(x))
            key = None if writer is None else f"s{writer}"
            box.sources += [key] if key else []
            text = f"step {writer} : {x.type}" if key else str(x.type)
            box.facts.append(Fact("reads", text, key))
        stored = (name for x in group.operands if is_shared(x) for name in stored_in(x))
        box.facts += [Fact("uses", name) for name in dict.fromkeys(stored)]
        box.facts += [Fact("writes", str(x.type)) for x in group.outputs]
        box.sources = list(dict.fromkeys(box.sources))
        boxes.append(box)
    return boxes


def linked(stages: Sequence[Graph], schedule: Schedule, steps: Sequence[Box]) -> list[Box]:
    """The first stage's boxes, each told of the steps that run it; and those are told of it."""
    runners: defaultdict[Tensor, list[Box]] = defaultdict(list)
    for group, step in zip(schedule.groups, steps, strict=True):
        for node in group.nodes:
            runners[node].append(step)
    boxes, numbers = node_boxes(stages[0]), stages[0].numbers()
    for node, heir in heirs(stages).items():
        if node not in boxes or isinstance(node.op, Input):
            continue
        box, facts = boxes[node], []
        for step in runners[heir]:
            facts.append(Fact("kernel", step.lines[0], step.key))
            facts += [Fact("its time", f.text) for f in step.facts if f.label == "time"]
            step.facts.append(Fact("runs", f"%{numbers[node]} {node.op.name}", box.key))
        if node.op.family in ("product", "row") and runners[heir]:
            box.share = runners[heir][0].share
        box.facts += facts or [Fact("kernel", "none: it moves no data")]
    return list(boxes.values())


def arena_charts(schedule: Schedule) -> list[Chart]:
    charts = []
    for zone in schedule.plan.zones:
        bars = []
        for slot, (size, first, last) in zone.lifetimes.items():
            x, offset = schedule.plan.tensors[slot], zone.offsets[slot]
            label = f"{x.op.name} {x.type}: {size:,} bytes at {offset:,}, steps {first} to {last}"
            bars.append(Bar(label, f"s{first}", offset, size, first, last))
        charts.append(Chart(f"Arena offsets: {describe_zone(zone)}", len(schedule.groups), bars))
    return charts
