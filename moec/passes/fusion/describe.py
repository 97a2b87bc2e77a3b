"""What a group computes, as a `Problem`, and which groups share one.

    %g, %u = grouped_gemm(permute(%x), ...)        =>    gather_gemm-768x2-k2048-bf16
    %act = map(%g, %u) { silu(%g) * %u }

Groups with one problem take one tiling, and share a launch wherever their dependences allow.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from moec.ir import graph as g
from moec.ir.dtype import F32, DType
from moec.ir.expr import is_call, terms, walk
from moec.ir.graph import ROW, TOKEN, Graph, Op
from moec.ir.problem import GROUPED_KINDS, Kind, Problem, Product, Routing
from moec.passes.fusion.groups import LOW_RANK, Group, Grouping


def routing_of(graph: Graph) -> Routing:
    widths = [op.operands[0].dims[1].size or 1 for op in graph.ops if isinstance(op, g.TopK)]
    widths += [op.dims[1].size or 1 for op in graph.ops if isinstance(op, g.Router)]
    if (sort := graph.sort) is None:
        return Routing(1, max((op.k for op in graph.ops if isinstance(op, g.TopK)), default=1), max(widths, default=1))
    return Routing(sort.experts, sort.operands[0].dims[1].size or 1, max([*widths, sort.among or sort.experts]))


class Describer:
    """`dtypes` has the inputs' own, where they are known; `model` stands in for the others."""

    def __init__(self, grouping: Grouping, model: DType, dtypes: Mapping[str, DType]) -> None:
        self.grouping, self.values, self.model, self.dtypes = grouping, grouping.values, model, dtypes
        self.routing = routing_of(self.values.graph)

    def kind(self, group: Group) -> Kind:
        root, short, products = group.members[0], self.values.short, self.grouping.products(group)
        if self.values.is_router(root):
            return Kind.router
        if isinstance(root, g.Outer | g.GroupedOuter):
            sides = [factor.dims[-1] for factor in root.operands if not isinstance(factor, g.Sort)]
            thin = any(side in short or (side.size or 0) < LOW_RANK // 2 for side in sides)
            return Kind.sum if len(sides) == 1 else Kind.narrow if thin else Kind.outer
        if grouped := [op for op in products if isinstance(op, g.GroupedGemm)]:
            rows = max(grouped, key=_depth).operands[0]
            gathers = any(isinstance(op, g.Permute) and len(op.dims) == 2 for op in self.values.work(rows))
            return Kind.gather_gemm if gathers and not group.has(g.Combine) else Kind.grouped_gemm
        if products:
            thin = self.values.sorts and all(op.operands[0].dims[1] in short for op in products)
            return Kind.narrow if thin else Kind.gemm
        if any(isinstance(op, g.Quantize) for op in group.members):
            return Kind.quantize
        if sums := self.grouping.sums(group):
            return Kind.sum if sums == group.members and group.local.isdisjoint(sums) else Kind.row
        if root.dims[:1] == (TOKEN,) and set(root.dims[1:]) <= short and root not in self.values.deep:
            return Kind.select
        return Kind.combine if group.has(g.Combine) else Kind.map

    def problem(self, group: Group) -> Problem:
        """Of the group by itself."""
        kind, root = self.kind(group), group.members[0]
        base = Problem(kind, self.model, self.routing)
        if kind == Kind.select:
            return replace(base, reads=sum(isinstance(op, g.Put) for op in group.work))
        if isinstance(root, g.Outer | g.GroupedOuter) and kind != Kind.sum:
            height, width = (_size(factor.dims[1]) for factor in outer_factors(root))
            product = Product(isinstance(root, g.GroupedOuter), width, height)
            return replace(base, dtype=self._common_dtype(outer_factors(root)), cols=width, products=(product,))
        multiplied = [root] if kind == Kind.router else self.grouping.products(group)
        products, minor = self._products(multiplied, group)
        operands = [one for op in multiplied for one in op.operands[:2] if one.type.element != "order"]
        return replace(
            base,
            dtype=self._common_dtype(operands) if multiplied else self.model,
            cols=(group.points[-1].size or 1) if group.points else 1,
            products=products,
            per_row=ROW in group.points or isinstance(root, g.GroupedOuter),
            combines=group.has(g.Combine),
            reads=0 if products and not self.values.sorts else len(group.wide_reads),
            writes=sum(op.dims == group.points for op in group.members),
            biased=any(isinstance(op, g.Spread) and len(op.dims) == 2 for op in group.work),
            quantises=max((op.group for op in group.members if isinstance(op, g.Quantize)), default=0),
            quantises_input=any(isinstance(op, g.Quantize) and op not in group.members for op in group.work),
            minor_weights=minor,
        )

    def shared_problems(self) -> dict[Group, Problem]:
        """Each group's problem, which also describes the groups that it is launched with."""
        own = {group: self.problem(group) for group in self.grouping.groups}
        classes: dict[object, list[Group]] = {}
        for group in own:
            classes.setdefault(_launch_class(own[self._launched_with(group, own)]), []).append(group)
        problems: dict[Group, Problem] = {}
        for groups in classes.values():
            problems |= dict.fromkeys(groups, _together([own[group] for group in groups]))
        return problems

    def _launched_with(self, group: Group, own: Mapping[Group, Problem]) -> Group:
        """A dense product, such as a shared expert's, runs as extra tiles of a grouped one that is shaped like it."""
        if own[group].kind != Kind.gemm:
            return group
        mine, depth = own[group], self.grouping.products(group)[0].operands[0].dims[1]

        def suits(other: Group) -> bool:
            theirs = own[other]
            if theirs.kind not in GROUPED_KINDS or theirs.combines or theirs.cols <= LOW_RANK < mine.cols:
                return False
            depths = {op.operands[0].dims[1] for op in self.grouping.products(other)}
            alike = depth in depths or group.points[1] == other.points[1]
            fits = mine.products[0].accumulators <= theirs.products[0].accumulators and mine.dtype == theirs.dtype
            return (
                alike and fits and other not in self.grouping.before(group) and group not in self.grouping.before(other)
            )

        return max(filter(suits, own), key=lambda other: _weight_count(own[other].products[0]), default=group)

    def _products(self, ops: list[Op], group: Group) -> tuple[tuple[Product, ...], int]:
        """The grouped products and the dense ones; and the weights of the low-rank terms that are added to them."""
        found, minor = [], 0
        for grouped in (True, False):
            sums = _accumulators([op for op in ops if isinstance(op, g.GroupedGemm) == grouped], group, self.grouping)
            if not sums:
                continue
            major = [[op for op in added if _depth(op) == max(map(_depth, added))] for added in sums]
            minor += sum(
                _depth(op) * _size(op.dims[1]) for a, b in zip(sums, major, strict=True) for op in a if op not in b
            )
            deepest = max(major, key=lambda added: sum(map(_depth, added)))
            rows, weight = deepest[0].operands[:2]
            rows = rows.operands[0] if isinstance(rows, g.Permute) else rows
            form = weight.format.name if isinstance(weight, g.Decode) else "model"
            run = rows.group if isinstance(rows, g.Quantize) else 0
            found.append(
                Product(
                    grouped,
                    _size(deepest[0].dims[1]),
                    sum(map(_depth, deepest)),
                    len(sums),
                    form,
                    run,
                    len(deepest),
                    weight.dims[-1] == deepest[0].dims[1],
                )
            )
        return tuple(found), minor

    def _common_dtype(self, operands: list[Op]) -> DType:
        """Matrix units take two operands of one dtype, so any that is not the model's makes the product fp32."""
        return self.model if all(self._dtype(op) == self.model for op in operands) else F32

    def _dtype(self, op: Op) -> DType:
        while isinstance(op, g.Permute):
            op = op.operands[0]
        if isinstance(op, g.Input):
            return self.dtypes.get(op.name, self.model)
        return self.model if op.type.element == "model" or isinstance(op, g.Quantize) else F32


def outer_factors(op: Op) -> list[Op]:
    """An outer product's operands. A gathered one goes first, to the side of the tile that has fewer elements."""
    factors = (one for one in op.operands if not isinstance(one, g.Sort))
    return sorted(factors, key=lambda one: not isinstance(one, g.Permute))


def _accumulators(products: list[Op], group: Group, grouping: Grouping) -> list[list[Op]]:
    """The products, in lists that share an accumulator: they are added, and are equally deep or of low rank."""
    holder = {op: [op] for op in products}  # for a product, or a sum that holds one
    for op in sorted(group.work, key=grouping.position.__getitem__):
        if not isinstance(op, g.Map):
            continue
        operands = dict(zip(op.arguments, op.operands, strict=True))
        for total in (node for node in walk(op.body) if is_call(node, "add")):
            first, *rest = [holder[operands[t]] for t in terms(total) if operands.get(t) in holder] or [[]]  # type: ignore[call-overload, index]
            for other in rest:
                if other is not first and len({_depth(one) for one in first + other if _depth(one) > LOW_RANK}) <= 1:
                    first += other
                    holder = {key: first if value is other else value for key, value in holder.items()}
            if first and total is op.body and op.element == "f32":
                holder[op] = first
    return list({id(added): added for added in holder.values()}.values())


def _launch_class(problem: Problem) -> object:
    if problem.kind in (Kind.gemm, Kind.row, *GROUPED_KINDS):
        return problem.key
    if problem.kind in (Kind.outer, Kind.narrow):
        return problem.kind, problem.dtype
    return Kind.combine if problem.kind == Kind.map else problem.kind


def _together(problems: list[Problem]) -> Problem:
    def importance(problem: Problem) -> tuple[object, ...]:
        return [(one.grouped, _weight_count(one)) for one in problem.products[:1]], problem.combines, problem.cols

    main, *others = sorted(problems, key=importance, reverse=True)
    return replace(
        main,
        dtype=F32 if any(one.dtype == F32 for one in problems) else main.dtype,
        products=(*main.products, *(product for one in others for product in one.products)),
        reads=max(one.reads for one in problems),
        quantises=max(one.quantises for one in problems),
    )


def _weight_count(product: Product) -> int:
    return product.cols * product.depth * product.accumulators


def _depth(product: Op) -> int:
    return _size(product.operands[0].dims[1])


def _size(dim: g.Dim) -> int:
    assert dim.size is not None
    return dim.size
