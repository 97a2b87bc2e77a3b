"""The CPU's passes. Its emitter walks indices itself, and decodes packed weights in its own order."""

from __future__ import annotations

from moec.backends.cpu.products import Product, find_products
from moec.backends.pipeline import Pass, Pipeline
from moec.ir import tile as t
from moec.ir.expr import Call, Const, Var
from moec.ir.kernel import Load, Store
from moec.passes.tile.hoist import hoist

_PRODUCTS = Pass(find_products, "products that get micro-kernels")
_HOIST = Pass(hoist, "named values", follows=(_PRODUCTS,))
_NODES = (Const, Var, Call, Load, Product, t.InRange, t.LaneReduce, t.Dot, t.Fold)
_STATEMENTS = (Store, t.For, t.If, t.Sync, t.Let, t.Accumulate)

PIPELINE = Pipeline("tvm on a CPU", (_PRODUCTS, _HOIST), (_PRODUCTS, _HOIST), (*_NODES, *_STATEMENTS))
