"""How long a stage should take on Hopper. Every figure here is a prediction, used only to rank."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from moec.ir.schedule import Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling.shape import Shape

NEVER = float("inf")


@dataclass(frozen=True)
class Job:
    shape: Shape
    target: Target
    tokens: int

    @property
    def slots(self) -> int:
        return self.tokens * self.shape.top_k

    @property
    def tall(self) -> bool:
        return bool(self.shape.shared) or self.slots > 8 * self.shape.experts

    def halves(self, stage: str) -> int:
        return self.shape.halves if stage == "up" else 1

    def sides(self, stage: str, shared: bool = False) -> tuple[int, int]:
        """An expert product's columns and depth."""
        inner = self.shape.shared if shared else self.shape.inner
        return (inner, self.shape.hidden) if stage == "up" else (self.shape.hidden, inner)


@dataclass(frozen=True)
class Structure:
    family: str
    height: int
    chunk: int
    fuse_logits: bool

    def seen_by(self, stage: str) -> Structure:
        if stage in ("up", "down", "combine"):
            return replace(self, chunk=16, fuse_logits=False)
        return replace(self, height=0, family="decode" if self.family == "decode" else "tile")

    def stages(self, job: Job) -> tuple[str, ...]:
        if self.family == "decode":
            return "logits", "up", "down"
        scan = ("scan",) if self.fuse_logits and job.tokens > self.chunk else ()
        return "logits", "select", "count", *scan, "scatter", "up", "down", "combine"


def cdiv(a, b):
    return math.ceil(a / b)


def row_tiles(job, height):
    mean = job.slots / job.shape.choices
    if mean > 20 * height:
        return job.shape.experts * (mean / height + 0.5)
    if mean < height / 4:
        return job.shape.experts_hit(job.tokens)
    spread = math.sqrt(mean * 2)
    return job.shape.experts * sum(0.5 * math.erfc((n * height + 0.5 - mean) / spread) for n in range(int(2 * mean / height) + 3))


def run(job, blocks, resident, latency, busy, dram):
    sms = job.target.processors
    terms = (cdiv(blocks, sms * resident) * latency, cdiv(blocks, sms) * busy, dram / job.target.bandwidth)
    return 1.5e-6 + sum(t**4 for t in terms) ** 0.25


def seconds(job, s, stage, t):
    sh, size, threads = job.shape, job.shape.dtype.size, 32 * t.warps
    chunk = min(s.chunk, job.tokens); chunks = cdiv(job.tokens, s.chunk)
    def alu(blocks, elements, steps, ops=3):
        busy = elements * ops / 64 / 1.7e9
        return run(job, blocks, max(1, 16 // t.warps), 1e-6 + steps * 0.25e-6 + busy * max(1, 4 / t.warps) * 1.5, busy, 0)
    if stage == "select":
        n = cdiv(chunk, t.rows)
        cross = t.warps > 1 and sh.choices > 128 or t.rows < t.warps
        return alu(chunks, n * t.rows * sh.choices * sh.top_k * 2, n * sh.top_k * (1.2 if cross else 0.5)) - s.fuse_logits * 1.5e-6
    if stage == "count":
        return alu(chunks, chunk * sh.top_k * sh.experts, cdiv(sh.experts, t.cols) * chunk * sh.top_k / t.depth / t.unroll) - 2.5e-6
    if stage == "scan":
        return alu(cdiv(chunks, t.rows) * cdiv(sh.experts, t.cols), t.rows * t.cols * chunks, chunks / t.depth / t.unroll)
    if stage == "scatter":
        slots = chunk * sh.top_k
        scans = 0 if s.fuse_logits else chunks
        steps = slots / t.depth / 2 + cdiv(sh.experts, t.cols) * (1 + scans / t.depth / 2)
        return alu(chunks * cdiv(slots, t.rows), t.rows * (slots / 2 + sh.experts + 8 * scans) + scans * sh.experts, steps) - (chunks == 1) * 2e-6
    if stage == "combine":
        e = t.rows * power_of_two(sh.top_k) * t.cols
        return run(job, cdiv(job.tokens, t.rows) * cdiv(sh.hidden, t.cols), min(32, 65536 // (threads * (24 + e // threads // 2))), 2e-6, e * 2 / 128 / 1.7e9, job.tokens * (sh.top_k + 1) * sh.hidden * size) * (1.02 if t.cols < 256 * t.warps else 1)
    halves = job.halves(stage)
    if stage == "logits":
        width, reach = sh.choices, sh.hidden // t.split
        rows, dram = cdiv(job.tokens, t.rows) * t.split, (job.tokens + sh.choices) * sh.hidden * size + 8 * job.tokens * sh.choices * t.split
    else:
        width, reach = job.sides(stage)
        dram = (sh.experts_hit(job.tokens) + sh.shared / sh.inner) * width * reach * halves * size + job.slots * (width + (reach if stage == "down" else 0)) * size
        rows = (job.slots if stage == "up" else cdiv(job.tokens, t.rows)) if s.family == "decode" else row_tiles(job, t.rows) + cdiv(job.tokens, t.rows) * sh.shared / sh.inner
    blocks, steps = rows * cdiv(width, t.cols), cdiv(reach, t.depth)
    if t.rows < 16:
        e = t.cols * t.depth * halves * (t.rows * power_of_two(sh.top_k) if stage == "down" else 1)
        ahead = max(t.unroll, t.stages - 1)
        regs = 32 + e * (t.rows if stage != "down" else 1) / threads * ((steps > 1) + t.unroll / 2)
        if regs > 240: return NEVER
        occ = min(32, 65536 // (threads * int(regs)), 2048 // threads, t.resident or 99)
        pre = (2.2e-6 if stage == "up" and not t.resident else 0.8e-6)
        return run(job, blocks, max(occ, 1), pre + cdiv(steps, ahead) * 1e-6, (steps * e * 3 / 128 + 300) / 1.7e9, dram * (1.15 if t.depth < 64 else 1)) + t.resident * 0.3e-6
    step = (t.rows + t.cols * halves) * t.depth * size
    out = t.rows * t.cols * size // t.slices
    smem = step * t.stages + (min(out, 32768) if not t.box_store else out) * t.flatten + 1024
    if smem > job.target.shared_bytes: return NEVER
    regs = 40 + t.rows * t.cols * halves // threads
    occ = min(job.target.shared_bytes // smem, 65536 // (threads * regs))
    if t.resident > occ: return NEVER
    occ = t.resident or occ
    rate = job.target.flops / job.target.processors / (1 if size == 2 else 16)
    mma = 2 * max(t.rows, 32) * t.cols * halves * t.depth / rate * (1.0 if t.cols * halves >= 256 else 1.12)
    busy = max(mma, step / 48e9)
    if stage == "logits" and s.fuse_logits:
        blocks, steps = rows, steps * cdiv(width, t.cols)
    ends = (0.5e-6 if t.flatten else 2.5e-6) + t.rows * t.cols * (5e-11 if t.box_store else 8e-11)
    thrash = 1.3 if t.group == 1 and stage != "logits" and width * reach * halves * size > 20e6 and job.slots > t.rows * sh.experts else 1
    return run(job, blocks, occ, ends + steps * max(busy, 1e-6 / (t.stages - 1)), steps * busy, dram) * thrash
