"""A `LayerSpec` as a graph."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from moec.errors import InputError
from moec.ir import graph as g
from moec.ir.expr import Expr, call, equal, maximum, where
from moec.ir.formats import FORMATS, activation_group
from moec.ir.graph import TOKEN, Dim, Element, Graph, Op, elementwise, tensor

if TYPE_CHECKING:
    from moec.spec import LayerSpec

# Each entry point's results.
ENTRIES = {
    "forward": ("y",),
    "forward_with_ids": ("y", "chosen"),
    "forward_with_scores": ("y", "chosen", "logits", "scores"),
    "route": ("chosen", "gates"),
    "route_with_logits": ("chosen", "gates", "logits"),
    "route_with_scores": ("chosen", "gates", "logits", "scores"),
    "experts": ("y",),
    "grouped": ("y",),
}
OPTIONAL = frozenset(("ids", "residual", "router_logits"))
_PAST_TABLE = 2**30  # stands for the expert of a token that the hash table has no row for


def with_slots(slots: int) -> str:
    """The entry point `experts`, for a caller whose routing has this many slots in place of the spec's `top_k`."""
    return f"experts_with_{slots}_slots"


def on_experts(entry: str, held: int) -> str:
    """An entry point for a caller that holds this many of the experts, and says which in `expert_map`."""
    return f"{entry}_on_{held}_experts"


def split_entry(entry: str) -> tuple[str, int | None, int | None]:
    """The key of `ENTRIES` that an entry point is a form of, and the counts of slots and experts that it names."""
    found = re.fullmatch(r"(.*?)(?:_with_(\d+)_slots)?(?:_on_(\d+)_experts)?", entry)
    assert found
    return found[1], int(found[2]) if found[2] else None, int(found[3]) if found[3] else None


def build(spec: LayerSpec, entry: str = "forward", given: Collection[str] = ()) -> Graph:
    """The graph of one of `ENTRIES`. `given` holds those of the `OPTIONAL` inputs that the caller passes."""
    entry, slots, held = split_entry(entry)
    layer = _Layer(spec, slots or spec.top_k, held)
    values: dict[str, Op] = {}
    if entry == "experts":
        ids: Op = tensor("ids", TOKEN, layer.slot, element=Element.index)
        parts = layer.projected(ids, tensor("gates", TOKEN, layer.slot, element=Element.f32))
    elif entry == "grouped":
        counts = tensor("counts", Dim("expert", spec.experts), element=Element.index)
        rows = tensor("x", TOKEN, Dim("latent", spec.latent)) if spec.latent else layer.x
        parts = layer.routed(rows, g.Expand((counts,), name="owner"), None)
    else:
        logits = layer.logits("router_logits" in given)
        scores, ids, gates = layer.route(logits, "ids" in given)
        chosen = elementwise(lambda e: e, ids, element=Element.index) if isinstance(ids, g.Input) else ids
        values = {"chosen": chosen, "gates": gates, "logits": logits, "scores": scores}
        parts = layer.projected(ids, gates) + layer.shared()
    if "residual" in given:
        parts.append(tensor("residual", TOKEN, parts[0].dims[1], element=Element.f32))
    values["y"] = elementwise(lambda first, *rest: sum(rest, first), *parts, element=Element.model)
    return Graph({name: values[name] for name in ENTRIES[entry]})


def expert_rows(spec: LayerSpec, x: Op, order: Op) -> Op:
    """What the spec's routed experts give for each sorted row, within any graph. Their weights are its new inputs."""
    return _Layer(spec, spec.top_k, None).rows(x, order, None)


class _Layer:
    def __init__(self, spec: LayerSpec, slots: int, held: int | None) -> None:
        self.spec, self.held = spec, held
        self.hidden, self.slot = Dim("hidden", spec.hidden), Dim("slot", slots)
        self.x = tensor("x", TOKEN, self.hidden)

    def logits(self, given: bool) -> Op:
        spec = self.spec
        choice = Dim("choice", spec.choices)
        if given:
            return elementwise(lambda logit: logit, tensor("router_logits", TOKEN, choice, element=Element.f32))
        x = tensor("router_input", TOKEN, self.hidden) if spec.router_input else self.x
        logits: Op = g.Router((x, tensor("router", choice, self.hidden, element=Element.f32)), name="product")
        if spec.router_bias:
            logits = elementwise(
                Expr.__add__, logits, tensor("router_bias", choice, element=Element.f32), name="biased"
            )
        return logits

    def route(self, logits: Op, replayed: bool) -> tuple[Op, Op, Op]:
        spec, choice = self.spec, logits.dims[1]
        scores = self.scores(logits)
        ids: Op
        listed = None
        if replayed:
            ids = tensor("ids", TOKEN, self.slot, element=Element.index)
        elif spec.select == "hash":
            table = tensor("hash_table", Dim("vocabulary"), self.slot, element=Element.index)
            tokens = tensor("token_ids", TOKEN, element=Element.index)
            listed = g.Take((table, tokens), "vocabulary", _PAST_TABLE, name="listed")
            # A token past the table goes to expert 0 with NaN gates, which reach its output wherever that expert runs.
            ids = elementwise(
                lambda e: where(equal(e, _PAST_TABLE), 0, e), listed, element=Element.index, name="chosen"
            )
        else:
            # Softmax keeps the order of its logits, so a plain choice among its scores need not wait for them.
            plain = spec.score == "softmax" and not spec.selection_bias and (spec.group_rule or (1,))[-1] == 1
            keys = logits if spec.select == "logits" or plain else scores
            if spec.selection_bias:
                keys = elementwise(
                    Expr.__add__, keys, tensor("selection_bias", choice, element=Element.f32), name="keys"
                )
            ids = g.TopK((keys,), spec.top_k, spec.group_rule, name="chosen")
        gates: Op = g.Take((scores, ids), "choice", name="raw")
        if spec.normalize:
            guard = maximum if spec.epsilon_mode == "floor" else Expr.__add__
            if spec.top_k == 1:
                # This is the same in fp32, and its derivative is exactly 0 where rounding would leave noise.
                large = spec.epsilon * 2**25
                gates = elementwise(lambda p: where(p > large, 1.0, p / guard(p, spec.epsilon)), gates, name="share")
            else:
                total = g.Reduce((gates,), "sum", name="total")
                gates = elementwise(lambda gate, total: gate / guard(total, spec.epsilon), gates, total, name="share")
        if spec.expert_scale:
            factors = g.Take((tensor("expert_scale", choice, element=Element.f32), ids), "choice", name="factors")
            gates = elementwise(Expr.__mul__, gates, factors, name="scaled")
        if listed:
            gates = elementwise(lambda p, e: where(equal(e, _PAST_TABLE), math.nan, p), gates, listed, name="known")
        return scores, ids, elementwise(lambda gate: gate * spec.scale, gates, name="gates")

    def scores(self, logits: Op) -> Op:
        if self.spec.score != "softmax":
            return elementwise(self.spec.score_expr, logits, name="scores")  # type: ignore[arg-type]
        peak = g.Reduce((logits,), "max", name="peak")
        powers = elementwise(lambda logit, peak: call("exp", logit - peak), logits, peak, name="powers")
        return elementwise(Expr.__truediv__, powers, g.Reduce((powers,), "sum", name="mass"), name="scores")

    def projected(self, ids: Op, gates: Op) -> list[Op]:
        """The routed experts, between their latent projections if they have any."""
        spec = self.spec
        if not spec.latent:
            return self.routed(self.x, ids, gates)
        if spec.latent_norm and self.held:
            raise InputError("a layer with latent_norm takes no `expert_map`, as the norm needs the sum over all ranks")
        latent = Dim("latent", spec.latent)
        narrow = g.Linear((self.x, tensor("latent_in", latent, self.hidden)), name="latent_in_out")
        parts = self.routed(_rounded(narrow, "latent"), ids, gates)
        total: Op = elementwise(lambda first, *rest: sum(rest, first), *parts, name="latent_sum")
        if spec.latent_norm:
            squares = g.Reduce((elementwise(lambda z: z * z, total, name="latent_squares"),), "sum")
            total = elementwise(
                lambda z, squares, weight: z / call("sqrt", squares / spec.latent + spec.latent_epsilon) * weight,
                *(total, squares, tensor("latent_norm", latent, element=Element.f32)),
                name="latent_normed",
            )
        back = tensor("latent_out", self.hidden, latent)
        return [g.Linear((_rounded(total, "latent_result"), back), name="latent_out_out")]

    def routed(self, x: Op, ids: Op, gates: Op | None) -> list[Op]:
        spec = self.spec
        if self.held:
            places = tensor("expert_map", Dim("mapped", spec.experts), element=Element.index)
            order = g.Sort((g.Take((places, ids), "mapped", name="local"),), self.held, spec.choices, name="order")
        else:
            order = g.Sort((ids,), spec.experts, name="order")
        on_input = gates if spec.weight_on == "input" else None
        out = self.rows(x, order, on_input)
        parts: list[Op] = [g.Combine((out, order) if on_input or not gates else (out, order, gates), name="routed")]
        if spec.identity_experts and gates:
            kept = elementwise(lambda gate, e: where((e >= spec.experts) & (e < spec.choices), gate, 0.0), gates, ids)
            weight = g.Reduce((kept,), "sum", name="identity_weight")
            parts.append(elementwise(Expr.__mul__, x, weight, name="identity"))
        return parts

    def rows(self, x: Op, order: Op, on_input: Op | None) -> Op:
        spec, hidden = self.spec, x.dims[1]
        expert, inner = Dim("expert", self.held or spec.experts), Dim("inner", spec.intermediate)

        def project(rows: Op, name: str, out: Dim, scale: Op | None = None) -> Op:
            weight = _weight(name, spec.weights, expert, out, rows.dims[1])
            value: Op = g.GroupedGemm((rows, weight, order), name=f"{name}_out")
            if scale is not None:
                # The product is linear in its rows, so a gate on the input is applied after it, in fp32.
                value = elementwise(Expr.__mul__, value, scale, name=f"{name}_scaled")
            if spec.expert_bias:
                bias = g.Spread((tensor(f"{name}_bias", expert, out, element=Element.f32), order))
                value = elementwise(Expr.__add__, value, bias, name=f"{name}_biased")
            return value

        rows = g.Permute((self.operand(x, spec.weights), order), name="rows")
        scale = g.Permute((on_input, order), name="row_gates") if on_input else None
        halves = [project(rows, name, inner, scale) for name in (["gate", "up"] if spec.gated else ["up"])]
        act = self.activate(spec.activation_expr, halves, "act", spec.weights)
        return _rounded(project(act, "down", hidden), "out")

    def shared(self) -> list[Op]:
        spec, hidden = self.spec, self.hidden
        if not spec.shared:
            return []
        inner = Dim("shared_inner", spec.shared)
        names = ["shared_gate_proj", "shared_up"] if spec.shared_gated else ["shared_up"]
        form = spec.shared_weights
        x = self.operand(self.x, form)
        halves: list[Op] = [g.Linear((x, _weight(name, form, inner, hidden)), name=f"{name}_out") for name in names]
        act = self.activate(spec.shared_activation_expr, halves, "shared_act", form)
        down = _weight("shared_down", form, hidden, inner)
        out = _rounded(g.Linear((act, down), name="shared_down_out"), "shared_out")
        if spec.shared_gate:
            weight = tensor("shared_gate", Dim("one", 1), hidden, element=Element.f32)
            logit = g.Reduce((g.Router((self.x, weight), name="shared_logit"),), "sum")
            out = elementwise(lambda value, logit: value * call("sigmoid", logit), out, logit, name="shared_gated")
        return [out]

    def group(self, form: str) -> int:
        """The channels that share a scale in what multiplies weights of this format; 0 if that is not quantised."""
        return activation_group(form) if self.spec.activations == "fp8" else 0

    def operand(self, value: Op, form: str) -> Op:
        return g.Quantize((value,), self.group(form), name=f"{value.name}_codes") if self.group(form) else value

    def activate(self, activation: Callable[[Expr, Expr], Expr], halves: list[Op], name: str, form: str) -> Op:
        element = Element.f32 if self.group(form) else Element.model
        return self.operand(elementwise(lambda *z: activation(z[0], z[-1]), *halves, element=element, name=name), form)


def _weight(name: str, form: str, *dims: Dim) -> Op:
    stored = tensor(name, *dims, element=Element(form))
    if form not in FORMATS:
        return stored
    parts = (tensor(name + end, *it.dims, element=it.element) for end, it in g.part_types(stored.type).items())
    return g.Decode((stored, *parts), name=f"{name}_weight")


def _rounded(value: Op, name: str) -> Op:
    return elementwise(lambda z: z, value, element=Element.model, name=name)
