"""LayerSpec: validation, shrinking and files."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError
from hypothesis import given, settings
from hypothesis import strategies as st

from moec.errors import SpecError
from moec.ir.dtype import F32
from moec.ir.expr import Var, call
from moec.spec import PRESETS, LayerSpec, presets, sources
from tests.support import ROOT

SMALL = LayerSpec(hidden=64, intermediate=32, experts=8, top_k=2)
SIZES = "hidden = 64\nintermediate = 32\nexperts = 8\ntop_k = 2\n"

# Written by the first release. Never edit it: every later one must still open it.
VERSION_1 = """\
version = 1
hidden = 96
intermediate = 40
experts = 10
top_k = 3
score = "sigmoid(2 * logit)"
select = "logits"
router_bias = true
selection_bias = true
groups = [
    4,
    2,
    1,
]
normalize = false
epsilon = 1e-12
epsilon_mode = "floor"
scale = 2.5
expert_scale = true
weight_on = "input"
activation = "silu(clamp(g, max=7)) * u"
expert_bias = true
shared = 24
shared_gate = true
shared_activation = "relu(u) ** 2"
identity_experts = 2
router_input = true
"""
EVERYTHING = LayerSpec(
    hidden=96,
    intermediate=40,
    experts=10,
    top_k=3,
    score="sigmoid(2 * logit)",
    select="logits",
    router_bias=True,
    selection_bias=True,
    groups=(4, 2, 1),
    normalize=False,
    epsilon=1e-12,
    epsilon_mode="floor",
    scale=2.5,
    expert_scale=True,
    weight_on="input",
    activation="silu(clamp(g, max=7)) * u",
    expert_bias=True,
    shared=24,
    shared_gate=True,
    shared_activation="relu(u) ** 2",
    identity_experts=2,
    router_input=True,
)


def test_import_and_presets_need_no_heavy_package():
    code = "import sys, moec.spec; moec.spec.LayerSpec.load('olmoe'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "transformers", "huggingface_hub", "tomli_w"} & set(modules)


def test_equal_specs_have_one_spelling():
    plain = SMALL.replace(groups=(4, 2), scale=2.0)
    other = SMALL.replace(groups=[np.int64(4), 2, 2], scale=2, hidden=np.int32(64))
    assert (other, hash(other), repr(other)) == (plain, hash(plain), repr(plain))
    assert (plain.groups, plain.group_rule, SMALL.group_rule) == ((4, 2), (4, 2, 2), None)
    assert pickle.loads(pickle.dumps(EVERYTHING)) == LayerSpec(**EVERYTHING.to_dict()) == EVERYTHING


def test_derived_properties():
    g, u = Var("a", F32), Var("b", F32)
    assert (EVERYTHING.choices, EVERYTHING.gated, EVERYTHING.shared_gated) == (12, True, False)
    assert not SMALL.replace(activation="gelu(u)").gated
    assert SMALL.score_expr(g) is None
    assert SMALL.replace(score="sigmoid").score_expr(g) is call("sigmoid", g)
    assert SMALL.replace(score="logit").score_expr(g) is g
    assert SMALL.activation_expr(g, u) is SMALL.shared_activation_expr(g, u) is g * call("sigmoid", g) * u
    assert EVERYTHING.shared_activation_expr(g, u).free == {u}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(hidden=0), "hidden must be from 1 to 131072"),
        (dict(intermediate=10**5000), "intermediate must be from"),
        (dict(shared=-1), "shared must be from 0"),
        (dict(hidden=True), "hidden must be an integer"),
        (dict(hidden=64.0), "hidden must be an integer"),
        (dict(hidden="64"), "hidden must be an integer, not '64'"),
        (dict(top_k=9), "only 8 experts"),
        (dict(top_k=33, experts=64), "top_k must be from 1 to 32"),
        (dict(experts=2048, identity_experts=1), "limit is 2048"),
        (dict(normalize=1), "normalize must be true or false"),
        (dict(scale=float("nan")), "scale must be finite"),
        (dict(scale=True), "scale must be a number"),
        (dict(epsilon=-1e-6), "epsilon must not be negative"),
        (dict(select="score"), "did you mean 'scores'"),
        (dict(weight_on=["input"]), "weight_on must be a string"),
        (dict(score="sigmod"), "did you mean 'sigmoid'"),
        (dict(score="1 + 1"), "must use `logit`"),
        (dict(score="tanh(logits)"), r"score 'tanh\(logits\)'.*did you mean 'logit'"),
        (dict(activation="silu(g)"), "must use `u`"),
        (dict(activation=None), "activation must be a string"),
        (dict(shared=8, shared_activation="silu(x)"), "shared_activation .* unknown variable 'x'"),
        (dict(shared_gate=True), "need a shared expert"),
        (dict(select="hash", selection_bias=True), "ranks nothing"),
        (dict(select="hash", groups=(2, 1)), "ranks nothing"),
        (dict(groups=4), "groups must be"),
        (dict(groups=(3, 1)), "do not divide"),
        (dict(groups=(4, 2), identity_experts=1), "do not divide the router's 9"),
        (dict(groups=(4, 5)), "kept must be from 1 to 4"),
        (dict(groups=(4, 2, 3)), "best .* from 1 to 2"),
        (dict(groups=(4, 1), top_k=3), "fewer than top_k"),
        (dict(topk=2), "did you mean 'top_k'"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_invalid_specs_are_refused(changes, message):
    with pytest.raises(SpecError, match=message):
        SMALL.replace(**changes)


@st.composite
def specs(draw):
    count, size = draw(st.integers(1, 32)), draw(st.integers(1, 64))
    kept, best = draw(st.integers(1, count)), draw(st.integers(1, size))
    identity = draw(st.just(0) | st.integers(0, count * size - 1))
    return EVERYTHING.replace(
        hidden=draw(st.integers(1, 2**17)),
        intermediate=draw(st.integers(1, 2**17)),
        shared=draw(st.integers(1, 2**17)),
        experts=count * size - identity,
        identity_experts=identity,
        top_k=draw(st.integers(1, min(32, kept * size))),
        groups=draw(st.sampled_from([None, (count, kept, best)])),
    )


@settings(derandomize=True, deadline=None, max_examples=300)
@given(specs())
def test_shrinking_changes_only_sizes(spec):
    small = spec.shrunk()
    assert small.hidden <= 128 and small.intermediate <= 64 and 0 < small.shared <= 128
    assert small.choices <= 16 and small.top_k <= 4
    assert bool(small.identity_experts) == bool(spec.identity_experts)
    if spec.groups:
        assert (small.groups[1] < small.groups[0]) == (spec.groups[1] < spec.groups[0])
    sizes = ("hidden", "intermediate", "shared", "experts", "identity_experts", "top_k", "groups")
    assert small.replace(**{name: getattr(spec, name) for name in sizes}) == spec
    assert small.shrunk() == small


def test_shrunk_groups_keep_their_rule():
    assert LayerSpec.load("deepseek-v2").shrunk().group_rule == (4, 2, 1)
    assert LayerSpec.load("deepseek-v3").shrunk().group_rule == (4, 2, 2)


@pytest.mark.parametrize("text", [VERSION_1, "\ufeff" + VERSION_1, VERSION_1.replace("\n", "\r\n")], ids=range(3))
def test_version_1_opens(tmp_path, text):
    (tmp_path / "layer.toml").write_bytes(text.encode())
    assert LayerSpec.load(tmp_path / "layer.toml") == EVERYTHING


def test_save_and_load(tmp_path):
    path = tmp_path / "layer.toml"
    for spec in (EVERYTHING, *map(LayerSpec.load, PRESETS)):
        spec.save(path)
        assert LayerSpec.load(str(path)) == spec
    assert path.read_text().startswith("version = 1\n")
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "layer.toml"
    SMALL.save(path)
    monkeypatch.setattr(sources.os, "fsync", full_disk)
    with pytest.raises(SpecError, match="No space left"):
        EVERYTHING.save(path)
    assert LayerSpec.load(path) == SMALL
    assert list(tmp_path.iterdir()) == [path]


def test_save_refuses_a_name_that_load_would_misread(tmp_path):
    with pytest.raises(SpecError, match=r"must end in \.toml"):
        SMALL.save(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", "version = 2\nnew = 1", "format version 2 is newer"),
        ("a.toml", 'version = "1"', "version must be an integer"),
        ("a.toml", SIZES + "normalise = false", "unknown field 'normalise': did you mean 'normalize'"),
        ("a.toml", "hidden = 64", "lacks intermediate, experts, top_k"),
        ("a.toml", SIZES + 'scale = "2.5"', "scale must be a number"),
        ("a.toml", SIZES + "scale = 2,5", "not valid TOML.*line 5"),
        ("a.toml", SIZES.encode("utf-16"), "UTF-8"),
        ("a.json", "", "not valid JSON"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", "[1]", "must be a JSON object"),
        ("a.safetensors", bytes(sources.MAX_FILE_BYTES["JSON"] + 1), "over 16,777,216 bytes"),
        ("a.toml", b"#" * 2**17, "over 65,536 bytes"),
    ],
    ids=range(12),
)
def test_bad_files_are_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SpecError, match=f"{name}: .*{message}"):
        LayerSpec.load(tmp_path / name)


def test_a_spec_file_has_no_layers(tmp_path):
    SMALL.save(tmp_path / "a.toml")
    with pytest.raises(SpecError, match="takes no layer index"):
        LayerSpec.load(tmp_path / "a.toml", layer=1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("deepseek-v4", "did you mean 'deepseek-v4-pro' or 'deepseek-v4-flash'"),
        ("mixtrall-8x7b", "did you mean 'mixtral-8x7b'"),
        ("zzz", "expected one of mixtral-8x7b, "),
        ("specs/missing.toml", "no such file"),
        ("./missing", "no such preset, file or folder"),
        (Path("owner/name"), "no such file"),
        (".", "no config.json"),
        ("", "expected a preset"),
        ("a\0b", "no such preset"),
        ({"model_type": "mixtral"}, "from_config"),
    ],
)
def test_unknown_sources_are_refused(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecError, match=message):
        LayerSpec.load(source)


@pytest.mark.parametrize(
    ("alias", "name"),
    [("DeepSeek_V3", "deepseek-v3"), ("Llama 4 Maverick", "llama-4-maverick"), ("granite", "granite-3.1-1b")],
)
def test_preset_names_are_forgiving(alias, name):
    assert LayerSpec.load(alias) == LayerSpec.load(name)


def test_folders_and_hub_ids(tmp_path, monkeypatch):
    def download(repository, filename, revision=None):
        if repository != "owner/model":
            raise OSError("not found\non the hub")
        if not (tmp_path / filename).exists():
            raise EntryNotFoundError(filename)
        return str(tmp_path / filename)

    (tmp_path / "config.json").write_text(json.dumps(presets.CONFIGS["olmoe"]))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert LayerSpec.load(tmp_path) == LayerSpec.load("owner/model") == LayerSpec.load("olmoe")
    with pytest.raises(SpecError, match=r"owner/other: no such file .* not found on the hub"):
        LayerSpec.load("owner/other")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT8_SQ"}}')
    with pytest.raises(SpecError, match="INT8_SQ"):
        LayerSpec.load("owner/model")
