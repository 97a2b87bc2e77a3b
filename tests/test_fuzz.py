"""Seeded mutations of everything that moec parses. Each is understood or refused with a moec error, and quickly.

`MOEC_FUZZ_CASES` sets how many of each kind are tried. A failure names its seed.
"""

import json
import os
import random
import re
import time
import warnings

import pytest

import moec
from moec.errors import MoecError
from moec.ir.dtype import BF16
from moec.ir.parse import parse_graph
from moec.ir.target import load_target
from moec.ir.text import to_text
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from moec.scheduling import store
from moec.spec import presets
from moec.spec.expression import FUNCTIONS
from tests.support import SUPPORT
from tests.support.machines import EVERYTHING, SIMULATED, SMALL

CASES = int(os.environ.get("MOEC_FUZZ_CASES") or (5000 if EVERYTHING else 100))
PRESETS = ("deepseek-v3", "gpt-oss-20b", "qwen3-30b-a3b", "deepseek-v4-pro")
H100 = load_target("h100")

NUMBERS = ["0", "1", "-1", "2", "0.5", "-0.0", "1e38", "1e-46", "1e999", "2147483648", "9" * 25, "1_0", "0x10", "1j"]
ODD = [*"()[]{}<>,:=%*/-+&|\"'\\.\n\t\0é²−", "**", "//", "nan", "inf", "true", "None", "lambda", "not", "if", "x"]
VALUES = [None, True, "", "8", "sigmoid", -1, 0, 1, 3, 0.5, 1e300, 2**31, 2**70, float("nan"), [], [1], [[]], {}]


def mutated(text, rng):
    """A few tokens dropped, repeated or replaced: most often by another of the same kind, which gets further."""
    tokens = re.findall(r"%?[A-Za-z_]\w*|%\d+|[\d.]+|\s+|.", text)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at = rng.choice([n for n, token in enumerate(tokens) if not token.isspace()] or [0])
        kind = re.match(r"%|[A-Za-z_]|[\d.]|", tokens[at])[0]
        alike = [t for t in tokens if (t[:1] == "%", t[:1].isalpha()) == (kind == "%", kind.isalpha()) and t.strip()]
        options = NUMBERS if kind.isdigit() else alike or ODD
        tokens[at] = rng.choice([*rng.choices(options, k=6), "", rng.choice(ODD), tokens[at] * rng.choice((2, 50))])
    return "".join(tokens)


def changed(value, rng):
    """JSON with one value somewhere replaced, or one key dropped."""
    if not (isinstance(value, dict) and value) or rng.random() < 0.03:
        return rng.choice(VALUES)
    key = rng.choice([*value, *[key for key in value if isinstance(value[key], dict)] * 8])
    rest = {name: item for name, item in value.items() if name != key}
    return rest if rng.random() < 0.1 else rest | {key: changed(value[key], rng)}


def expression(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(["g", "u", "g", "u", rng.choice(NUMBERS[:8])])
    a, b, c = (expression(rng, depth - 1) for _ in range(3))
    forms = [f"({a} {rng.choice('+-*/')} {b})", f"-{a}", f"({a}) ** {rng.choice([2, -1, 0.5])}", f"max({a}, {b})"]
    forms += [f"where({a} {rng.choice(['<', '>=', '=='])} {b}, {c}, {a})", f"clamp({a}, {b}, {c})"]
    unary = [name for name in FUNCTIONS if name not in ("min", "max", "clamp", "where")]
    return rng.choice([*forms, *(f"{rng.choice(unary)}({a})" for _ in range(3))])


def fuzz(attempt):
    """Gives how many cases were accepted."""
    accepted = 0
    for seed in range(CASES):
        start = time.process_time()
        try:
            with warnings.catch_warnings(action="ignore"):
                attempt(random.Random(seed))
            accepted += 1
        except MoecError as error:
            assert str(error), f"seed {seed}"
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        assert time.process_time() - start < 10, f"seed {seed}"
    assert 0 < accepted < CASES, "the cases must fall on both sides"


def lower(layer, entry="forward"):
    """As far as generated source, which has to be Python."""
    definition = Definition(layer)
    plan = definition.plan(entry, usual_layouts(definition.graph(entry), BF16), H100, 16)
    for source in plan.executable.sources:
        compile(source.text, source.name, "exec")


def test_expressions():
    def attempt(rng):
        text = expression(rng, rng.randint(1, 3))
        spec = SMALL.replace(activation=mutated(text, rng) if rng.random() < 0.6 else text)
        graph = Definition(spec).graph()
        Definition(spec).graph("forward:save")  # differentiates it
        assert to_text(parse_graph(to_text(graph))) == to_text(graph)
        if rng.random() < 0.1:
            lower(spec)

    fuzz(attempt)


def test_graphs():
    texts = [to_text(Definition(moec.LayerSpec.load(name).shrunk()).graph()) for name in PRESETS]
    texts.append(re.sub("//.*", "", (SUPPORT / "latent.mlir").read_text()))

    def attempt(rng):
        graph = parse_graph(mutated(rng.choice(texts), rng), FUNCTIONS)
        assert to_text(parse_graph(to_text(graph))) == to_text(graph)
        if rng.random() < 0.3:
            lower(moec.compile(graph).definition.layer)

    fuzz(attempt)


def test_configs(tmp_path):
    def attempt(rng):
        (tmp_path / "config.json").write_text(json.dumps(changed(dict(presets.find(rng.choice(PRESETS))), rng)))
        Definition(moec.LayerSpec.load(tmp_path, rng.choice([None, 0, 5]))).graph()

    fuzz(attempt)


def test_spec_fields():
    def attempt(rng):
        fields = moec.LayerSpec.load(rng.choice(PRESETS)).to_dict()
        spec = moec.LayerSpec(**fields | {rng.choice(list(fields)): rng.choice(VALUES)})
        assert moec.LayerSpec(**json.loads(json.dumps(spec.to_dict()))) == spec
        Definition(spec.shrunk()).graph()

    fuzz(attempt)


@pytest.fixture
def stored(tmp_path):
    key, schedule = store.Key("device", "toolchain", "layer"), SIMULATED.compile(SMALL, "stream").definition.schedule
    path = store.write(tmp_path, key, 16, store.Record(schedule, 1e-5, "uniform", "2027-01-01", "2.11", {"count": 3}))
    return key, path, json.loads(path.read_text())


def test_schedule_files(stored):
    key, path, content = stored

    def attempt(rng):
        path.write_text(json.dumps(changed(content, rng)))
        for tokens, record in store.read(path.parent, key).items():
            store.write(path.parent, key, tokens, record)
            assert store.read(path.parent, key)[tokens].schedule == record.schedule

    fuzz(attempt)
