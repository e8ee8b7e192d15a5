"""A policy as an ONNX graph, for a batch of observations. docs/deploying.md lists its inputs."""

import functools
from typing import Any

import numpy as np

from cpi_jax._src.app.export.contents import Contents, mask_input
from cpi_jax._src.app.export.onnx_graph import Graph, Name
from cpi_jax._src.base.errors import InputError, import_extra
from cpi_jax._src.runtime.layout import Slot
from cpi_jax._src.runtime.plan import Member, Plan

Chances = tuple[Name, Name, Name]  # Of each listed value, and the other entries' means and draws.


def written(contents: Contents) -> bytes:
    graph, constants = Graph(), contents.constants
    facts = {"certificate": constants["CERTIFICATE"], "horizon": constants["HORIZON"]}
    if "TABLES" in constants:
        facts["actions"] = actions = contents.stand_ins["actions"]
        _table(graph, constants["TABLES"], constants["HORIZON"], actions)
    elif any(member.get("features") for member in constants["MEMBERS"]):
        raise InputError("ONNX cannot hold your own features. A .py file takes them as features=.")
    elif any(member.get("parameters") for member in constants["MEMBERS"]):
        raise InputError("ONNX cannot hold your tuned rule. Use its `parameters`, or a .py file.")
    else:
        _Mixture(graph, contents.plan).write()
    return graph.file(facts)


def answers(file: bytes, contents: Contents) -> np.ndarray:
    """What the file says to the questions."""
    constants, plan, columns, steps, masks, memories, _, stand_ins = contents
    session = import_extra("onnxruntime", "onnx").InferenceSession(file)
    given = {"step": steps.astype(np.int64), "mask": masks, "memory": memories}
    if plan is None:
        kind = _labels(list(constants["TABLES"][0])).dtype
        given["state"] = np.array([str(x) if kind == "O" else x for x in columns[0]], kind)
    else:
        layout, flat = plan.layout, plan.layout.flat(stand_ins["rule"](None))
        for field, column in zip(layout.fields, columns, strict=True):
            given[field.name] = column.astype(np.int64 if field.counts else np.float32)
        for slot, place in zip(layout.slots, layout.places, strict=True):
            one = np.arange(layout.counts[0]) == 0 if layout.is_choice else slot.values(flat[place])
            given[_rule_input(slot)] = np.repeat(np.array([one], np.float32), len(steps), 0)
    names = [x.name for x in session.get_outputs() if x.name in ("probabilities", "mean_action")]
    found = session.run(names, {each.name: given[each.name] for each in session.get_inputs()})
    return np.hstack([each.reshape(len(steps), -1) for each in found])


class _Mixture:
    """As `Plan` acts. Where that would raise an error, the action is one that does not exist."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan, self.layout, self.actions = graph, plan, plan.layout, plan.actions
        self.checks: list[Name] = []
        self.inputs = self._observed()
        self.zeros = graph(
            "Mul", graph.cast(graph("IsNaN", graph.columns(self.inputs, [0])), np.float32), 0.0
        )
        self.allowed = self._allowed() if self.actions.parts else ""
        self.memory, self.step = "", _step(graph, plan.horizon, self.checks)
        if plan.memory:
            width = sum(field.width for field in self.layout.fields) + self.actions.recalled_size
            self.memory = graph.input("memory", np.float32, plan.memory, width)

    def write(self) -> None:
        graph, actions, members = self.graph, self.actions, self.plan.members
        weights, options = [each["weight"] for each in members], list(map(self._chances, members))
        chosen = graph("Reshape", graph.draw(graph("Add", self.zeros, weights)), [-1, 1])

        def mean(part: int) -> Name:
            terms = (graph("Mul", x[part], w) for x, w in zip(options, weights, strict=True))
            self.checks.append(graph.is_finite(total := graph("Sum", *terms)))
            return total

        def picked(part: int) -> Name:
            found = graph("Flatten", options[0][part])
            for index, option in enumerate(options[1:], 1):
                found = graph(
                    "Where", graph("Equal", chosen, index), graph("Flatten", option[part]), found
                )
            return found

        parts, centres = [], list[tuple[str, Name, Any]]()
        if actions.parts:
            picks = graph.draw(graph("Reshape", picked(0), [-1, actions.exists.shape[1]]))
            parts.append(graph.cast(graph("Reshape", picks, [-1, actions.parts]), np.float32))
            listed = graph.columns(graph("Flatten", mean(0)), np.flatnonzero(actions.exists))
            centres.append(("probabilities", listed, (int(actions.counts.sum()),)))
        if len(actions.low):
            parts.append(picked(2))
            shape = self.layout.slots[0].shape if len(self.layout.slots) == 1 else actions.low.shape
            centres.append(("mean_action", mean(1), shape))
        valid = functools.reduce(functools.partial(graph, "And"), self.checks)
        flat = self._write_action(graph("Concat", *parts, axis=1), valid)
        for name, value, shape in centres:
            graph.output(name, graph("Where", valid, value, np.nan), np.float32, *shape)
        if self.plan.memory:
            self._write_memory(flat)

    def _write_action(self, flat: Name, valid: Name) -> Name:
        """Gives `flat`, rounded as the action is."""
        graph, whole = self.graph, np.zeros(self.actions.size, bool)
        for slot, place in zip(self.layout.slots, self.layout.places, strict=True):
            whole[place] = slot.is_whole
        flat = graph("Where", whole, graph("Round", flat), flat)
        for slot, place in zip(self.layout.slots, self.layout.places, strict=True):
            values = graph.columns(flat, np.arange(self.actions.size)[place])
            low = np.array(slot.low)
            if slot.listed:
                values = graph("Add", graph.cast(values, np.int64), low.astype(np.int64))
            none = np.minimum(low, 0).astype(np.int64) - 1 if slot.listed else np.nan
            kind = np.int64 if slot.listed else np.float32
            graph.output(slot.name, graph("Where", valid, values, none), kind, *slot.shape)
        return flat

    def _write_memory(self, flat: Name) -> None:
        graph, actions = self.graph, self.actions
        if actions.is_choice:
            seen = graph.cast(graph("Equal", flat, 1.0 * np.arange(actions.counts[0])), np.float32)
        else:
            half = np.maximum(actions.counts - 1, 1) / 2
            shifted = graph("Sub", flat, np.append(half, actions.centre))
            seen = graph("Div", shifted, np.append(half, actions.radius))
        latest = graph("Concat", self.inputs, graph("Add", self.zeros, 1.0), seen, axis=1)
        rows = graph("Concat", graph("Unsqueeze", latest, [1]), self.memory, axis=1)
        width = sum(field.width for field in self.layout.fields) + actions.recalled_size
        kept = graph.columns(rows, range(self.plan.memory))
        graph.output("next_memory", kept, np.float32, self.plan.memory, width)

    def _observed(self) -> Name:
        graph, parts = self.graph, []
        for field in self.layout.fields:
            given = graph.input(field.name, np.int64 if field.counts else np.float32, *field.shape)
            part = graph("Flatten", given)
            if field.counts:
                entries, values = field.categories()
                part = graph.cast(graph("Equal", graph.columns(part, entries), values), np.float32)
                self.checks.append(
                    graph("Equal", graph("ReduceSum", part, [1]), 1.0 * len(field.counts))
                )
            parts.append(part)
        self.checks.append(graph.is_finite(inputs := graph("Concat", *parts, axis=1)))
        return inputs

    def _allowed(self) -> Name:
        """`[batch, lists, longest]`, as 0 and 1."""
        graph, layout, exists = self.graph, self.layout, 1.0 * self.actions.exists
        if not layout.masked:
            return graph("Add", graph("Unsqueeze", self.zeros, [2]), exists)
        field = mask_input(layout)
        mask = graph(
            "Flatten", field.name if field else graph.input("mask", bool, sum(layout.counts))
        )
        flags = graph.columns(graph.cast(graph.cast(mask, bool), np.float32), self.actions.places)
        allowed = graph("Mul", flags, exists)
        fewest = graph("ReduceMin", graph("ReduceSum", allowed, [2], keepdims=0), axes=[1])
        self.checks.append(graph("Greater", fewest, 0.0))
        return allowed

    def _chances(self, member: Member) -> Chances:
        graph, actions = self.graph, self.actions
        if member["kind"] == "network":
            return self._network(member)
        if member["kind"] == "rule":
            return self._rule()
        if member["kind"] == "table":
            place = graph("Reshape", graph.cast(self.inputs, np.int64), [-1])
            return (
                graph("Unsqueeze", _rows_at(graph, member["table"], self.step, place), [1]),
                "",
                "",
            )
        even = self.allowed and graph("Div", self.allowed, graph("ReduceSum", self.allowed, [2]))
        if not len(actions.low):
            return even, "", ""
        origin = graph("Add", self.zeros, 0 * actions.radius)
        noise = graph("Mul", graph("RandomUniformLike", origin, low=-1.0, high=1.0), actions.reach)
        return even, self._in_box(origin), self._in_box(noise)

    def _rule(self) -> Chances:
        graph, layout, actions = self.graph, self.layout, self.actions
        if layout.is_choice:
            listed = graph("Unsqueeze", graph.input("rule", np.float32, layout.counts[0]), [1])
            return self._if_allowed(listed), "", ""

        def joined(listed: bool) -> Name:
            slots = [slot for slot in layout.slots if slot.listed == listed]
            given = [
                graph("Flatten", graph.input(_rule_input(x), np.float32, *x.shape)) for x in slots
            ]
            return graph("Concat", *given, axis=1) if given else ""

        whole, free = joined(True), joined(False)
        if whole:
            lows = np.array([low for slot in layout.slots if slot.listed for low in slot.low])
            values = 1.0 * lows[:, None] + np.arange(actions.exists.shape[1])
            taken = graph("Equal", graph("Unsqueeze", graph("Round", whole), [2]), values)
            whole = self._if_allowed(graph.cast(taken, np.float32))
        return whole, free, free

    def _if_allowed(self, listed: Name) -> Name:
        graph = self.graph
        shares = graph("ReduceSum", graph("Mul", listed, self.allowed), [2], keepdims=0)
        self.checks.append(graph("Greater", graph("ReduceMin", shares, axes=[1]), 0.999))
        return listed

    def _network(self, member: Member) -> Chances:
        graph, actions, spread = self.graph, self.actions, member["spread"]
        outputs, first = self._outputs(member), int(actions.counts.sum())
        self.checks.append(graph.is_finite(outputs))
        listed, ordered = "", len(spread) - len(actions.low)
        if actions.parts:
            scores = graph.columns(outputs, actions.places)
            if ordered:
                means = graph.columns(outputs, first + np.arange(ordered)[:, None])
                offsets = graph("Div", graph("Sub", actions.grid, means), spread[:ordered, None])
                scores = graph("Sub", scores, graph("Mul", graph("Mul", offsets, offsets), 0.5))
            scores = graph("Where", graph.cast(self.allowed, bool), scores, -np.inf)
            listed = graph("Hardmax" if member["greedy"] else "Softmax", scores, axis=2)
        if not len(actions.low):
            return listed, "", ""
        mean = graph.columns(outputs, range(first + ordered, first + len(spread)))
        noise = graph(
            "Mul", graph("RandomNormalLike", mean), spread[ordered:] * (not member["greedy"])
        )
        return listed, self._in_box(mean), self._in_box(graph("Add", mean, noise))

    def _outputs(self, network: Member) -> Name:
        graph, parts = self.graph, [self.inputs]
        if network["memory"]:
            parts.append(graph("Flatten", graph.columns(self.memory, range(network["memory"]))))
        if network["timed"]:
            parts.append(graph.cast(self.step, np.float32))
        values = graph("Sub", graph("Concat", *parts, axis=1), network["shift"])
        values = graph("Mul", values, network["scale"])
        if "rows" not in network:
            return self._dense(network["layers"], values)
        count, width = len(network["rows"]), len(network["joining"][0]["bias"])
        rows = graph(
            "Relu", self._dense(network["embedding"], graph.columns(values, network["rows"]))
        )
        pooled = (graph(way, rows, axes=[1], keepdims=0) for way in ("ReduceMean", "ReduceMax"))
        found = self._dense(network["layers"], graph("Concat", *pooled, values, axis=1))
        context = graph.columns(found, [range(count, count + width)])
        hidden = graph("Relu", graph("Add", self._dense(network["joining"], rows), context))
        own = graph("Flatten", self._dense(network["scoring"], hidden))
        return graph("Add", graph.columns(found, range(count)), own)

    def _dense(self, layers: list[Any], values: Name) -> Name:
        for depth, layer in enumerate(layers):
            values = self.graph("Relu", values) if depth else values
            values = self.graph(
                "Add", self.graph("MatMul", values, layer["weights"]), layer["bias"]
            )
        return values

    def _in_box(self, point: Name) -> Name:
        graph, actions = self.graph, self.actions
        action = graph("Add", graph("Mul", point, actions.radius), actions.centre)
        return graph("Min", graph("Max", action, actions.low), actions.high)


def _table(graph: Graph, tables: list[Any], horizon: int | None, actions: Any) -> None:
    states, names, checks = _labels(list(tables[0])), _labels(actions), list[Name]()
    rows = np.array([[[row.get(a, 0.0) for a in actions] for row in t.values()] for t in tables])
    options: Any = {"keys_strings" if states.dtype == "O" else "keys_int64s": states.tolist()}
    # An unknown label gets a place beyond the end, which the runtime refuses.
    options |= {"values_int64s": range(len(states)), "default_int64": 2**40, "domain": "ai.onnx.ml"}
    place = graph("LabelEncoder", graph.input("state", states.dtype), **options)
    chances = _rows_at(graph, rows if horizon else rows[0], _step(graph, horizon, checks), place)
    drawn = graph.draw(chances)
    for valid in checks:
        drawn = graph("Where", graph("Reshape", valid, [-1]), drawn, len(names))
        chances = graph("Where", valid, chances, np.nan)
    names = np.append(names, "" if names.dtype == "O" else min(0, *names) - 1)
    graph.output("action", graph("Gather", names, drawn), names.dtype)
    graph.output("probabilities", chances, np.float32, len(actions))


def _step(graph: Graph, horizon: int | None, checks: list[Name]) -> Name:
    """`[batch, 1]`, within the horizon. That it was so is one of the `checks`."""
    if horizon is None:
        return ""
    given = graph("Flatten", graph.input("step", np.int64))
    step = graph("Clip", given, 0, horizon - 1)
    checks.append(graph("Equal", step, given))
    return step


def _rows_at(graph: Graph, rows: np.ndarray, step: Name, place: Name) -> Name:
    if rows.ndim == 2:
        return graph("Gather", rows, place)
    return graph("GatherND", rows, graph("Concat", step, graph("Flatten", place), axis=1))


def _rule_input(slot: Slot) -> Name:
    return slot.name.replace("action", "rule", 1)


def _labels(labels: Any) -> np.ndarray:
    whole = all(isinstance(label, int) for label in labels)
    return np.array(labels, np.int64) if whole else np.array([*map(str, labels)], object)
