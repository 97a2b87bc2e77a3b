"""Seeded random graphs: a routed layer with random steps before, inside and after its experts."""

import operator
import random

from moec.ir import graph as g
from moec.ir.expr import call, maximum
from moec.ir.graph import TOKEN, Dim, Element, elementwise, tensor
from tests.support.layers import F32, MODEL, layer_norm, rms_norm, rounded

# Smooth, and bounded in slope, so that no step is ill-conditioned.
UNARY = (
    lambda z: z * call("sigmoid", z) + z / 2,
    lambda z: call("tanh", z) + z / 4,
    lambda z: z / call("sqrt", 1 + z * z),
    lambda z: 0.5 * z + 0.25,
)
BINARY = (operator.add, lambda a, b: a - b / 2, lambda a, b: a * call("sigmoid", b), lambda a, b: a + call("tanh", b))
WIDTHS = (16, 24, 32, 40, 64, 70)
# The compiler's own words, which a graph is free to use too.
WORDS = ("row_of", "counts", "part", "other", "before", "up", "router", "tile", "block", "within", "offsets", "w", "z")


class _Builder:
    def __init__(self, seed):
        self.random, self.taken, self.order = random.Random(seed), {"x", "y", "z", "slot"}, None
        self.dims, self.matrices = [], []

    def name(self):
        word = self.random.choice(WORDS)
        name = word if word not in self.taken else f"{word}{len(self.taken)}"
        self.taken.add(name)
        return name

    def dim(self, sizes=WIDTHS):
        return Dim(self.name(), self.random.choice(sizes))

    def weight(self, *dims, element=MODEL):
        return tensor(self.name(), *dims, element=element)

    def element(self):
        return self.random.choice((MODEL, MODEL, F32))

    def project(self, value, out=None):
        """A product, whose weight may be stored either way round, be computed, or be used a second time."""
        depth, grouped = value.dims[1], value.dims[0] != TOKEN
        out = out or self.random.choice([self.dim(), *(dim for dim in self.dims if dim != depth)])
        self.dims.append(out)
        lead = (self.expert,) if grouped else ()
        used = [one for one in self.matrices if set(one.dims) == {*lead, out, depth}]
        weight = (
            used[0] if used and self.random.random() < 0.5 else self.weight(*lead, *self.random.sample((out, depth), 2))
        )
        self.matrices.append(weight)
        if self.random.random() < 0.05:
            weight = elementwise(
                lambda w, s: w * (1 + call("tanh", s) / 2), weight, self.weight(element=F32), element=MODEL
            )
        rows = value if self.random.random() < 0.1 else rounded(value)
        return g.GroupedGemm((rows, weight, self.order)) if grouped else g.Linear((rows, weight))

    def broadcast(self, value):
        """Something with fewer dimensions than the value."""
        options = [lambda: self.weight(value.dims[1], element=F32), lambda: self.weight(element=F32)]
        if value.dims[0] != TOKEN:
            options.append(lambda: g.Spread((self.weight(self.expert, value.dims[1], element=F32), self.order)))
            options.append(lambda: g.Spread((self.weight(self.expert, element=F32), self.order)))
            options.append(lambda: g.Permute((self.gates, self.order)))
        return self.random.choice(options)()

    def step(self, value, earlier):
        pick, width = self.random.choice, value.dims[1]
        match pick(("map", "join", "broadcast", "project", "gated", "low rank", "norm", "reduce")):
            case "map":
                return elementwise(pick(UNARY), value, element=self.element())
            case "join":
                other = pick([one for one in earlier if one.dims == value.dims])
                return elementwise(pick(BINARY), value, other, element=self.element())
            case "broadcast":
                return elementwise(pick(BINARY), value, self.broadcast(value), element=self.element())
            case "project":
                return self.project(value)
            case "gated":
                first = self.project(value)
                others = [self.project(value, first.dims[1]) for _ in range(pick((1, 1, 2)))]
                function = pick(BINARY)
                return elementwise(lambda a, *b: function(a, sum(b[1:], b[0])), first, *others, element=self.element())
            case "low rank":
                main = self.project(value)
                return elementwise(
                    operator.add, main, self.project(self.project(value, self.dim((4, 8, 16))), main.dims[1])
                )
            case "norm":
                weight = elementwise(lambda w: 1 + w, self.weight(width), element=MODEL)
                norms = (
                    rms_norm(value),
                    rms_norm(value, weight),
                    layer_norm(value, self.weight(width), self.weight(width)),
                )
                return pick(norms)
        kind = pick(("sum", "max"))
        total = g.Reduce((elementwise(pick(UNARY), value),), kind)
        scale = width.size if kind == "sum" else 4
        return elementwise(lambda z, total: z + call("tanh", total / scale), value, total, element=self.element())

    def steps(self, value, most):
        earlier = [value]
        for _ in range(self.random.randint(0, most)):
            earlier.append(self.step(earlier[-1], earlier))
        return earlier

    def route(self, value, experts):
        choice = Dim(self.name(), experts + self.random.choice((0, 0, 1)))
        kind = self.random.choice((g.Router, g.Router, g.Linear))
        logits = kind((rounded(value), self.weight(choice, value.dims[1], element=F32)))
        ids = g.TopK((logits,), self.random.randint(1, min(3, experts)))
        gates = elementwise(lambda z: 0.5 + call("sigmoid", z), g.Take((logits, ids), choice.name))
        if self.random.random() < 0.5:
            gates = elementwise(lambda p, total: p / maximum(total + 1, 0.5), gates, g.Reduce((gates,), "sum"))
        return ids, gates

    def build(self):
        x = tensor("x", TOKEN, self.dim())
        before = self.steps(x, 2)
        self.expert = self.dim((2, 3, 5))
        ids, self.gates = self.route(self.random.choice(before), self.expert.size)
        self.order = g.Sort((ids,), self.expert.size)
        inside = self.steps(self.project(g.Permute((rounded(before[-1]), self.order))), 3)
        rows = self.project(inside[-1], x.dims[1]) if inside[-1].dims[1] != x.dims[1] else inside[-1]
        y = g.Combine((self.steps(rows, 1)[-1], self.order, self.gates))
        if y.dims[1] != x.dims[1] and self.random.random() < 0.7:
            y = self.project(y, x.dims[1])
        # A token may have no expert, and its row must not be all zeros where a norm follows.
        beside = self.steps(before[-1], 1)[-1]
        beside = beside if beside.dims == y.dims else self.project(beside, y.dims[1])
        after = self.steps(elementwise(operator.add, y, beside, element=self.element()), 2)
        results = {"y": elementwise(lambda z: z, after[-1], element=Element.model)}
        if self.random.random() < 0.3:
            results["z"] = g.Reduce((elementwise(lambda z: z * z, self.random.choice(after)),), "sum")
        return g.Graph(results)


def random_graph(seed):
    return _Builder(seed).build()
