"""What an exported file holds, as plain data, and questions that test it against the original."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.app.runs.policy_codec import Decoder, Node
from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.policies.plans import plan_of
from cpi_jax._src.runtime.layout import Field, Layout
from cpi_jax._src.runtime.plan import Member, Plan
from cpi_jax._src.world.mdp import View

QUESTIONS = 2000
FOREIGN = (
    "The policy is made of your own JAX code, which cannot be exported. Networks that can are MLP "
    "and Linear, beside one rule of yours."
)


class Contents(NamedTuple):
    """The constants of an exported module, and what the original answers to some questions.

    Attributes:
        plan: of any policy but a table's. Its layout has a field even if that is not known.
        columns, steps, masks, memories: the questions. There is a column for each field.
        answers: profiles.
        stand_ins: for the user's `rule` and `features`, which never run; or a table's `actions`.
    """

    constants: dict[str, Any]
    plan: Any
    columns: list[Any]
    steps: np.ndarray
    masks: Any
    memories: Any
    answers: np.ndarray
    stand_ins: dict[str, Any]


def of_table(result: Result) -> Contents:
    agent, random = result._table_agent(), np.random.default_rng(0)
    tables, states = agent.tables, list(agent.tables[0])
    steps, places = (random.integers(len(each), size=QUESTIONS) for each in (tables, states))
    constants = {"CERTIFICATE": _certificate(result), "HORIZON": agent.horizon, "TABLES": tables}
    labels, actions = [states[place] for place in places], result.actions or ()
    rows = (tables[step][label] for step, label in zip(steps, labels, strict=True))
    answers = np.array([[row.get(action, 0) for action in actions] for row in rows])
    return Contents(constants, None, [labels], steps, None, None, answers, {"actions": actions})


def of_mixture(result: Result, node: Node, arrays: Mapping[str, Any], code: Mapping) -> Contents:
    if code.keys() - {"policy", "features"}:
        raise InputError(FOREIGN)
    blank = Decoder(arrays, {}, dict.fromkeys(code, print)).policy(node)
    known = blank._layout or Layout((), blank.space.slots)  # Format version 1 has none.
    plan = plan_of(blank, known, portable=True)
    if any(member["kind"] == "jax" for member in plan.members):
        raise InputError(FOREIGN)
    members = [{k: v for k, v in member.items() if k != "rule"} for member in plan.members]
    networks = [member for member in members if member["kind"] == "network"]
    row = sum(field.width for field in known.fields) + plan.actions.recalled_size
    widths = [len(each["shift"]) - each["timed"] - each["memory"] * row for each in networks]
    own_width = next((n for n, m in zip(widths, networks, strict=True) if m["features"]), 0)
    unknown = Field((), tuple(widths[:1]), "float32" if networks else "int32")
    layout = known if known.fields else Layout((unknown,), known.slots)

    flat = np.append(np.zeros(plan.actions.parts), plan.actions.centre)
    like, action = blank.space.like, layout.actions(flat[None])[0]
    stand_ins = {"rule": lambda _: action, "features": lambda x: _resized(x, own_width)}
    in_jax = stand_ins | {"policy": lambda _: flat.astype(like.dtype).reshape(like.shape)}
    original = Decoder(arrays, {}, in_jax).policy(node)
    columns, random = _observations(layout, members), np.random.default_rng(0)
    steps = random.integers(original.own_horizon or 1, size=QUESTIONS, dtype=np.int32)
    memories = np.float32(random.random((QUESTIONS, original.own_memory, row)) < 0.5)
    masks = np.ones((QUESTIONS, sum(layout.counts)), bool)
    if layout.masked and not any(member["kind"] == "table" for member in members):
        masks = random.random(masks.shape) < 0.7
        masks[:, plan.actions.places[:, 0]] = True
    if field := mask_input(layout):
        columns[layout.fields.index(field)][:] = masks.reshape(-1, *field.shape)
    seen: Any = columns[0] if len(columns) == 1 else columns
    seen = layout.encoded(columns) if layout.of_gymnasium else seen
    views = View(seen, jnp.asarray(masks), time=jnp.asarray(steps), memory=jnp.asarray(memories))
    answers = np.asarray(jax.jit(jax.vmap(original.profile))(views))

    constants = {
        "CERTIFICATE": _certificate(result),
        "HORIZON": plan.horizon,
        "LAYOUT": known.to_dict(),
        "MEMBERS": members,
        "RULE": result._rule_record if plan.rules else None,
    }
    questions = columns, steps, masks, memories[:, : plan.memory]  # type: ignore[index]
    return Contents(constants, Plan(layout, members, plan.horizon), *questions, answers, stand_ins)


def mask_input(layout: Layout) -> Field | None:
    """The part of the observation that is the whole mask, with one flag for each value."""
    field = layout.mask_field
    is_whole = field and len(field.path) == 1 and np.prod(field.shape) == sum(layout.counts)
    return field if is_whole else None


def _certificate(result: Result) -> dict[str, Any] | None:
    return result.certificate and result.certificate._to_dict()  # type: ignore[return-value]


def _observations(layout: Layout, members: list[Member]) -> list[np.ndarray]:
    """Twice as widely spread as those that the first network was scaled to."""
    random, width = np.random.default_rng(1), sum(field.width for field in layout.fields)
    plain = (m for m in members if m["kind"] == "network" and not m["features"])
    scaling = next(plain, {"shift": np.zeros(width), "scale": np.ones(width)})
    inputs = 2 * random.normal(size=(QUESTIONS, width)) / scaling["scale"][:width]
    inputs += scaling["shift"][:width]
    if rows := [m["rows"].shape[-2] for m in members if m["kind"] == "table"]:
        inputs = random.integers(min(rows), size=inputs.shape)
    columns, ends = [], np.cumsum([field.width for field in layout.fields])
    for field, part in zip(layout.fields, np.split(inputs, ends[:-1], axis=1), strict=True):
        if field.counts:
            part = field.first + random.integers(field.counts, size=(QUESTIONS, len(field.counts)))
        whole = "float" not in field.dtype
        column = np.rint(part).astype(np.int32) if whole else part.astype(np.float32)
        columns.append(column.reshape(QUESTIONS, *field.shape))
    return columns


def _resized(observation: Any, width: int) -> Any:
    """A stand-in for features, which does not depend on the order of the arrays."""
    return jnp.sin(sum(map(jnp.sum, jax.tree.leaves(observation))) * 0.1 + jnp.arange(width))
