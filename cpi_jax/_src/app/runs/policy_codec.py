"""A policy as JSON and named arrays. Users' functions are recorded by name, and never run."""

import functools
import hashlib
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import source_of
from cpi_jax._src.policies.function import FunctionPolicy, UniformPolicy
from cpi_jax._src.policies.items import Items
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.networks import MLP, Network
from cpi_jax._src.policies.parameters import Parameter, Parameters
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.schedule import Schedule
from cpi_jax._src.policies.scored import Actor, Greedy, Scored
from cpi_jax._src.policies.table import TablePolicy
from cpi_jax._src.policies.tuned import Tuned
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.world.spaces.product import space_for, space_of
from cpi_jax._src.world.spaces.space import Space
from cpi_jax._src.world.table import tupled

Node = dict[str, Any]


class MissingCode(InputError):
    """A saved policy depends on a user's code, and it was not given."""


class Encoder:
    """After `policy(...)`, `arrays` and `code` hold what the returned JSON refers to."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.code: dict[str, Node] = {}
        self._names: dict[int, str] = {}

    def policy(self, policy: Policy) -> Node:
        layout = {"layout": policy._layout.to_dict()} if policy._layout else {}
        return self._node(policy) | layout

    def _node(self, policy: Policy) -> Node:
        actions: Node = {"num_actions": policy.action_count}
        if not policy.action_count:
            actions["slots"] = Layout((), policy.space.slots).to_dict()["slots"]
        if isinstance(policy, Scored):
            actions |= {"softmax": isinstance(policy, Actor), "horizon": policy.horizon}
            actions["memory"] = policy.memory
        if isinstance(policy, Actor) and policy.greedy is not None:
            actions["greedy"] = self._array(policy.greedy)
        match policy:
            case TablePolicy():
                return {"kind": "table", "table": self._array(policy.table)}
            case Schedule():
                return {"kind": "schedule", "actions": self._array(policy.actions), **actions}
            case UniformPolicy():
                return {"kind": "uniform", **actions}
            case Tuned():
                function, point = self._code("policy", policy.source), self._array(policy.point)
                parameters = [each._asdict() for each in policy.parameters.each]
                facts = {"function": function, "parameters": parameters, "point": point}
                return {"kind": "tuned", **facts, **actions}
            case FunctionPolicy():
                function, params = self._code("policy", policy.function), self._tree(policy.params)
                return {"kind": "function", "function": function, "params": params, **actions}
            case Scored(network=MLP() as network):
                features = network.features and self._code("features", network.features)
                shape: Node = {"hidden": list(network.hidden), "features": features}
                if isinstance(network, Items):
                    shape["rows"] = network.spans
                return {"kind": "mlp", **shape, "params": self._tree(policy.params), **actions}
            case Scored(network=Network() as network):
                apply, params = self._code("apply", network.apply), self._tree(policy.params)
                return {"kind": "network", "apply": apply, "params": params, **actions}
            case Mixture():
                # A first policy that has been replaced outright need not be found again.
                return {
                    "kind": "mixture",
                    "first": self.policy(policy.pruned().first),
                    "components": self.policy(policy.components),
                    "weights": self._array(policy.weights),
                    "size": int(policy.size),
                }
        raise InputError(f"A {type(policy).__name__} cannot be saved.")

    def _array(self, array: Any) -> str:
        name = f"array_{len(self.arrays)}"
        self.arrays[name] = np.asarray(array)
        if self.arrays[name].dtype.kind not in "biuf":
            raise InputError(f"Parameters of dtype {self.arrays[name].dtype} cannot be saved.")
        return name

    def _tree(self, tree: Any) -> Node | None:
        if tree is None:
            return None
        if type(tree) is dict and all(type(key) is str for key in tree):
            return {"dict": {key: self._tree(value) for key, value in tree.items()}}
        if type(tree) in (list, tuple):
            return {type(tree).__name__: [self._tree(value) for value in tree]}
        if jax.tree_util.all_leaves([tree]):
            return {"array": self._array(tree)}
        leaves = [self._array(leaf) for leaf in jax.tree.leaves(tree)]
        return {"like": self._code("params", tree), "leaves": leaves}

    def _code(self, role: str, thing: Any) -> str:
        thing = source_of(thing)
        if id(thing) not in self._names:
            uses = sum(name.partition("_")[0] == role for name in self.code)
            name = f"{role}_{uses + 1}" if uses else role
            self._names[id(thing)] = name
            self.code[name] = {"origin": _origin(thing), "sha256": _digest(thing)}
        return self._names[id(thing)]


class Decoder:
    """Rebuilds a policy. `given` maps the names in `recorded` to the user's objects."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], recorded: dict[str, Node], given: Mapping[str, Any]
    ) -> None:
        missing = {name: entry["origin"] for name, entry in recorded.items() if name not in given}
        if missing:
            in_python = ", ".join(f"{name!r}: ..." for name in missing)
            flags = " ".join(f"--code {name}={origin}" for name, origin in missing.items())
            raise MissingCode(
                "The saved policy uses your own code, which is never run unasked. Pass "
                f"code={{{in_python}}} to load, or on the command line: {flags}"
            )
        for name, entry in recorded.items():
            if entry["sha256"] not in (None, _digest(given[name])):
                warnings.warn(
                    f"The source of {name!r} differs from that of {entry['origin']} when the run "
                    "was saved. If it behaves differently, the certificate does not apply.",
                    stacklevel=3,
                )
        self._arrays, self._given = arrays, given

    def policy(self, node: Node) -> Policy:
        policy, layout = self._node(node), node.get("layout")
        return policy._replace(
            _layout=layout and Layout.from_dict(_with_slots(layout, policy.space))
        )

    def _space(self, node: Node) -> Space:
        if "slots" in node:
            return space_for(Layout.from_dict({"slots": node["slots"]}).slots)
        return space_of(
            node.get("num_actions", 1), self._arrays[node["box"]] if "box" in node else None
        )

    def _node(self, node: Node) -> Policy:
        space = self._space(node)
        greedy = jnp.asarray(self._arrays[node["greedy"]]) if "greedy" in node else None
        scored: Any = Greedy
        if node.get("softmax") or not space.count:
            scored = functools.partial(Actor, greedy=greedy)
        scored = functools.partial(
            scored, horizon=node.get("horizon"), memory=node.get("memory", 0)
        )
        match node["kind"]:
            case "table":
                return TablePolicy(self._arrays[node["table"]])  # type: ignore[arg-type]
            case "schedule":
                return Schedule(self._arrays[node["actions"]], node["num_actions"])
            case "uniform":
                return UniformPolicy(space)
            case "function":
                function, params = self._given[node["function"]], self._tree(node["params"])
                return FunctionPolicy(function, space, params)
            case "tuned":
                fields = (map(tupled, map(x.get, Parameter._fields)) for x in node["parameters"])
                parameters = Parameters(tuple(map(Parameter._make, fields)))
                function, point = self._given[node["function"]], self._arrays[node["point"]]
                return Tuned(function, space, parameters, point)
            case "mlp":
                features = node["features"] and self._given[node["features"]]
                network = MLP(tuple(node["hidden"]), features=features)
                if "rows" in node:
                    spans = tuple(map(tuple, node["rows"]))
                    network = Items(network.hidden, count=space.count, spans=spans)
                return scored(network, self._tree(node["params"]), space)
            case "network":
                own = Network(_already_trained, self._given[node["apply"]])
                return scored(own, self._tree(node["params"]), space)
            case "mixture":
                first, stack = self.policy(node["first"]), self.policy(node["components"])
                if isinstance(stack, TablePolicy):  # Its first axis is the capacity.
                    stack = stack._replace(timed=stack.table.ndim == 4)
                weights = jnp.asarray(self._arrays[node["weights"]])
                return Mixture(first, stack, weights, jnp.int32(node["size"]))
        raise ValueError(f"unknown kind of policy {node['kind']!r}")

    def _tree(self, node: Node | None) -> Any:
        match node:
            case None:
                return None
            case {"array": name}:
                return jnp.asarray(self._arrays[name])
            case {"dict": items}:
                return {key: self._tree(value) for key, value in items.items()}
            case {"list": items}:
                return [self._tree(value) for value in items]
            case {"tuple": items}:
                return tuple(self._tree(value) for value in items)
        structure: Any = jax.tree.structure(self._given[node["like"]])
        if structure.num_leaves != len(node["leaves"]):
            raise InputError(
                f"{node['like']!r} must be parameters with {len(node['leaves'])} arrays, like the "
                f"saved ones, but has {structure.num_leaves}."
            )
        return structure.unflatten(self._tree({"array": name}) for name in node["leaves"])


def _with_slots(layout: Node, space: Space) -> Node:
    """Format version 2 has only the dtype of an environment's actions, and the first of them."""
    if "slots" in layout:
        return layout
    (slot,), first, kind = space.slots, layout["first_action"], layout["action_dtype"]
    ends = {name: tuple(x + first for x in getattr(slot, name)) for name in ("low", "high")}
    slot = slot._replace(dtype=kind or slot.dtype, **ends)  # type: ignore[arg-type]
    return layout | {"slots": [slot._asdict()], "of_gymnasium": kind is not None}


def _already_trained(key: jax.Array, observation: Any) -> Any:
    raise InputError("A loaded network has no `init`. To train, pass Network(init, apply).")


def _origin(thing: Any) -> str:
    """Where a person can look for `thing`."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    try:
        file = os.path.basename(inspect.getfile(inspect.unwrap(named)))
    except (TypeError, OSError):
        file = "FILE.py"
    return f"{file}:{named.__qualname__}"


def _digest(thing: Any) -> str | None:
    try:
        return hashlib.sha256(inspect.getsource(thing).encode()).hexdigest()
    except (TypeError, OSError):
        return None
