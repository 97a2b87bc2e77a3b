"""A back end's passes over tile programs, in an order that is checked when the pipeline is made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from moec.errors import IRError
from moec.ir.expr import Expr, walk
from moec.ir.kernel import Program
from moec.ir.tile import Statement, TileKernel, exprs, statements
from moec.ir.verify import verify

Tiled = Program[TileKernel]
Observer = Callable[[str, Tiled], None]


@dataclass(frozen=True, eq=False)
class Pass:
    run: Callable[[Tiled], Tiled]
    gives: str  # what holds of a program afterwards
    needs: tuple[Pass, ...] = ()  # these must have run
    follows: tuple[Pass, ...] = ()  # these would find nothing to do afterwards, so any that run must have

    @property
    def name(self) -> str:
        return self.run.__name__


@dataclass(frozen=True)
class Pipeline:
    """`needs` has the passes that the back end's kernels rely on, and `accepts` the nodes that its emitter spells."""

    backend: str
    passes: tuple[Pass, ...]
    needs: tuple[Pass, ...]
    accepts: tuple[type[Expr] | type[Statement], ...]

    def __post_init__(self) -> None:
        for position, step in enumerate(self.passes):
            for other in (*step.needs, *step.follows):
                if other in self.passes[position:]:
                    raise IRError(f"{self.backend}: the pass `{other.name}` must run before `{step.name}`")
            self._require(step.needs, f"`{step.name}`")
        self._require(self.needs, "the back end")

    def _require(self, passes: tuple[Pass, ...], user: str) -> None:
        for step in passes:
            if step not in self.passes:
                raise IRError(f"{self.backend}: the pass `{step.name}` is missing, and {user} needs {step.gives}")

    def __call__(self, program: Tiled, observe: Observer | None = None) -> Tiled:
        for step in self.passes:
            program = step.run(program)
            verify(program, f"after {step.name}")
            if observe:
                observe(step.name, program)
        for kernel in program.kernels:
            for node in (*statements(kernel.body), *walk(*exprs(kernel.body))):
                if not isinstance(node, self.accepts):
                    raise IRError(f"{self.backend}: kernel {kernel.name} still holds a {type(node).__name__}")
        return program
