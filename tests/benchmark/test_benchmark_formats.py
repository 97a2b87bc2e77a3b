"""Packed weights in the commands, the tuner and the benchmark."""

import json
from dataclasses import replace

import pytest
import torch

import moec
from bench import standard
from moec.benchmark import floors, report
from moec.benchmark.measure import Benchmark
from moec.benchmark.peers import select
from moec.benchmark.peers.base import Bound
from moec.cli import common, main
from moec.errors import SpecError
from moec.ir.dtype import BF16
from moec.ir.interpret import interpret
from moec.ir.target import load_target
from moec.runtime.check import graph_inputs, random_inputs
from moec.runtime.definition import Definition
from moec.spec.presets import CONFIGS
from moec.tuning import measure, workload
from tests.benchmark.test_benchmark import fake, invented

SPEC = moec.LayerSpec(hidden=64, intermediate=32, experts=8, top_k=2)
CPU = torch.device("cpu")


def simulated(peers, spec, **options):
    return Benchmark("toy", moec.compile(spec, simulate=True), peers, torch.bfloat16, CPU, **options)


@pytest.mark.parametrize(
    "source, weights, activations, words",
    [
        ("olmoe", None, None, ""),
        ("olmoe", "FP8", None, "fp8 weights, FP8 products"),
        ("olmoe", "fp8_channel", "BF16", "fp8_channel weights, weight-only"),
        ("deepseek-v3", None, "bf16", "fp8 weights, weight-only"),
        ("deepseek-v3", "bf16", None, ""),
        ("deepseek-v3", "Int4", None, "int4 weights"),
        ("deepseek-v4-pro", "mxfp4", None, "mxfp4 weights, fp8 shared expert, FP8 products"),
        ("gpt-oss-20b", "fp8", None, "fp8 weights, FP8 products"),
    ],
)
def test_the_options_choose_the_formats(source, weights, activations, words):
    definition = Definition(common.load_layer(source, None, weights, activations))
    assert definition.formats(load_target("h100")) == words
    assert definition.formats(load_target("cpu")) == words.replace("FP8 products", "weight-only")


def test_an_override_passes_a_refused_format_and_keeps_weight_only_fp8(tmp_path):
    config, spec = tmp_path / "config.json", tmp_path / "layer.toml"
    config.write_text(json.dumps(CONFIGS["olmoe"] | {"quantization_config": {"quant_method": "hqq"}}))
    with pytest.raises(SpecError, match="hqq"):
        common.load_layer(str(config))
    assert common.load_layer(str(config), weights="fp8").activations == "fp8"
    SPEC.quantized("fp8").save(spec)
    assert common.load_layer(str(spec), weights="fp8_64") == SPEC.quantized("fp8_64", "model")


@pytest.mark.parametrize("command", ["compile", "check", "tune", "bench"])
@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["olmoe", "--weights", "nf4"], "'nf4' is unknown; the choices are bf16, fp8,"),
        (["olmoe", "--activations", "fp8"], "add --weights fp8"),
        (["layer.mlir", "--activations", "fp8"], "FP8 products need a spec"),
    ],
)
def test_a_wrong_format_is_one_line(command, arguments, cause, capsys):
    assert main([command, *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_check_names_the_formats_and_leaves_frozen_weights_out(tmp_path, capsys):
    SPEC.save(path := tmp_path / "layer.toml")
    assert main(["check", str(path), "--target=h100", "--tokens=1", "--weights=int4", "--backward", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["formats"] == "int4 weights" and set(found["calls"][0]["gradients"]) == {"x", "router"}


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "int4"])
def test_the_floor_counts_the_bytes_of_the_tensors(name):
    spec, every = moec.LayerSpec(256, 128, 2, 2, shared=128).quantized(name), [torch.tensor([[0, 1]])]
    tensors = random_inputs(Definition(spec).graph(), 1, torch.bfloat16)
    forward, backward = (floors.count_work(spec, "layer", every, 2, phase) for phase in ("forward", "backward"))
    assert forward.bytes == sum(it.nbytes for it in tensors.values()) + tensors["x"].nbytes
    assert backward.flops == forward.flops
    assert backward.bytes == forward.bytes + tensors["x"].nbytes + tensors["router"].nbytes


def test_packed_weights_rotate_for_longer(monkeypatch):
    target = replace(load_target("h100"), cache_bytes=2**15)
    monkeypatch.setattr(workload, "resolve_target", lambda *_: target)
    calls = workload.Workload(Definition(SPEC.quantized("mxfp4")), 1, torch.bfloat16, CPU).calls
    assert len(calls) * SPEC.top_k * (calls[0]["gate_up"][0].nbytes * 1.5 * 17 / 16) > 4 * target.cache_bytes
    assert len({(id(call["down"]), id(call["down_scale"])) for call in calls}) == 6


def test_the_memory_estimate_counts_packed_bytes(monkeypatch):
    monkeypatch.setattr("moec.benchmark.probes.free_bytes", lambda _: 12 * 2**30)
    packed, plain = (Definition(moec.LayerSpec.load("deepseek-v3", weights=name)) for name in ("int4", "model"))
    assert common.obstacle(packed, BF16, 1, "cpu", False) is None
    assert common.obstacle(plain, BF16, 1, "cpu", False).startswith("needs 21.2 GiB")


def test_the_tuner_allows_fp8_products_their_own_error():
    def share(spec):
        setting = measure.Setting(
            Definition(spec, simulate=True).encode(), "forward", BF16, load_target("h100"), "cpu", 1, 64, "uniform"
        )
        bench = measure._Bench(replace(setting, threads=torch.get_num_threads()), workload.Weights())
        bench.expected, out = [torch.ones(64, 4)], torch.ones(64, 4)
        out[0] += 0.03
        return bench.error([out])

    assert share(SPEC.quantized("fp8", "fp8")) < 1 < share(SPEC.quantized("fp8"))


def test_a_peer_without_the_format_is_marked_or_left_out():
    spec = SPEC.quantized("fp8", "fp8")
    graph = Definition(spec).graph()

    def bind(call):
        return Bound(lambda: interpret(graph, graph_inputs(graph, call))["y"].bfloat16())

    native = replace(fake("native"), adapt=lambda setting: bind, keeps=lambda spec: ("gate_up", "down"))
    peers = [fake("plain"), fake("scaled", spoil=lambda y: 1.05 * y), native]
    result = simulated(peers, spec).check(1)[0]
    assert [(row.label, row.status) for row in result.rows] == [
        ("moec", "ok"),
        ("plain (dequantised)", "ok"),
        ("scaled (dequantised)", "wrong"),
        ("native", "ok"),
    ]
    assert "dequantised weights" in result.rows[1].notes[0] and "FP8 products" in report.heading(result)
    strict = simulated(peers, spec, same_format=True).check(1)[0]
    assert [row.status for row in strict.rows] == ["ok", "unsupported", "unsupported", "ok"]


def test_a_peer_trains_only_what_moec_does():
    pytest.importorskip("transformers")
    benchmark = simulated(select(["transformers-eager"]), SPEC.quantized("int4"), train=True)
    result, (_, peer) = benchmark.check(13, phase="backward")
    assert [row.status for row in result.rows] == ["ok", "ok"]
    assert {key for key, tensor in peer.calls[0].items() if tensor.requires_grad} == {"x", "router"}


def test_a_lead_over_dequantised_peers_meets_no_goal():
    result = invented("gpt-oss-120b-mxfp4", 1, 15, 30)
    assert list(map(str, standard.verdicts(result))) == [
        "less 3 launches ÷ floor 1.2 (≤ 1.25: met)",
        "lead 2 (≥ 1: met)",
    ]
    result.rows[1].dequantized = result.rows[3].dequantized = True
    assert str(standard.verdicts(result)[1]) == "lead: not run"
