"""Runs single passes on small graphs, and gives their IR as text."""

from moec.ir.dtype import BF16
from moec.ir.parse import parse_graph
from moec.ir.schedule import Schedule, TritonTiling
from moec.ir.target import load_target
from moec.ir.text import to_text
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts

INPUTS = """
  %x: tensor<token x hidden:128 x model>, %norm: tensor<hidden:128 x model>, %scale: tensor<f32>,
  %w: tensor<inner:64 x hidden:128 x model>, %v: tensor<inner:64 x hidden:128 x model>,
  %back: tensor<hidden:128 x inner:64 x model>, %router: tensor<choice:4 x hidden:128 x f32>,
  %ids: tensor<token x slot:2 x index>, %gates: tensor<token x slot:2 x f32>,
  %gate: tensor<expert:4 x inner:64 x hidden:128 x model>, %up: tensor<expert:4 x inner:64 x hidden:128 x model>,
  %down: tensor<expert:4 x hidden:128 x inner:64 x model>,
"""
EXPERTS = """
  %order = sort(%ids) {experts = 4}
  %rows = permute(%x, %order)
  %g = grouped_gemm(%rows, %gate, %order)
  %u = grouped_gemm(%rows, %up, %order)
  %act = map(%g, %u) { %g * %u } : model
  %product = grouped_gemm(%act, %down, %order)
  %out = map(%product) { %product } : model
  %y = combine(%out, %order, %gates)
  return %y
"""
ROUTED = "%logits = router(%x, %router)\n%chosen = top_k(%logits) {k = 2}" + EXPERTS.replace("%ids", "%chosen")


def graph(body):
    """It takes those of `INPUTS` that it reads."""
    return parse_graph(f"graph({INPUTS}) {{\n{body}\n}}")


def ops(value):
    """A graph's ops, one to a line, without their types."""
    return [line.strip().split(" : tensor")[0] for line in to_text(value).split(") {\n", 1)[1].splitlines()[:-1]]


def steps(layer, family="tile", tokens=256, target="h100", backend="auto", entry="forward", **tilings):
    """The text of the IR after each pass. `tilings` gives the fields of some kinds of problem."""
    kinds = {kind: TritonTiling(**one) if isinstance(one, dict) else one for kind, one in tilings.items()}
    schedule = Schedule(family, kinds, height=64 if family == "tile" else 16, dependent=target != "cpu")
    definition = Definition(graph(layer) if isinstance(layer, str) else layer, backend=backend, schedule=schedule)
    found = {}
    layouts = usual_layouts(definition.graph(entry), BF16)
    definition.plan(
        entry, layouts, load_target(target), tokens, observe=lambda name, ir: found.update({name: to_text(ir)})
    )
    return found


def kernel(text, name):
    """One kernel of a program's text."""
    start = text.index(f"  kernel @{name} ")
    return text[start : text.index("\n  }\n", start)]
