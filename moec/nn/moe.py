"""`moec.MoE`: a module that owns one layer's weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moec.checkpoints.packing import pack, pack_all, packed_formats, random_codes
from moec.errors import InputError
from moec.ir.dtype import DType
from moec.ir.formats import weight_of
from moec.ir.graph import Graph
from moec.nn.auxiliary import Account
from moec.nn.frozen import converted_dtype, keeping_dtypes, packed_tensors, prepare_to_load
from moec.nn.load import Load, Tally, read, training_pass
from moec.nn.losses import Losses, sequence_loss, switch_loss, z_loss
from moec.runtime import layout, summary
from moec.runtime.compiled import CompiledLayer, compile
from moec.spec import LayerSpec
from moec.torch_private import own_parameters

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from moec.parallel.placement import Placement
    from moec.parallel.weights import Sharding

# These steer the choice of experts, so no gradient reaches them.
_BUFFERS = ("selection_bias", "hash_table")

Extra = dict[str, Any]


class Routing(NamedTuple):
    """One call's routing, with a row for each token. The logits and scores are fp32, and differentiable."""

    ids: Tensor
    logits: Any = None
    scores: Any = None  # for every expert, and with no selection bias
    dropped: Tensor | None = None  # true where a router with a capacity left a slot or a token out


class MoE(nn.Module):
    """One MoE layer, with each weight under the op's keyword for it.

    `selection_bias` (fp32) and `hash_table` (int64, with `vocabulary` rows) are buffers, and keep those dtypes
    whatever the module is converted to. `recompute` and `batch_invariant` are as for `moec.compile`.

    The weights are plain and trainable, whatever format the spec names. With `packed`, the experts' are in that
    format, frozen, and keep their dtypes too, as do their scales.

    A training pass, which is one in training mode and outside `no_grad`, counts each expert's load, and computes
    `losses`, which `moec.aux_loss` gives.

    With `expert_parallel`, each rank of that mesh or group holds some of the experts, and passes its own tokens. All
    of them must make the layer, and every call, together. A `placement` says which rank holds which, for serving.
    """

    sharding: Sharding | None = None
    _always_routed = False  # a subclass with a router of its own cannot leave any call to the fused op

    def __init__(
        self,
        spec: LayerSpec,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        target: str = "auto",
        backend: str = "auto",
        simulate: bool = False,
        *,
        packed: bool = False,
        vocabulary: int | None = None,
        recompute: bool = False,
        batch_invariant: bool = False,
        losses: Losses | None = None,
        expert_parallel: DeviceMesh | dist.ProcessGroup | None = None,
        placement: Placement | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(spec, LayerSpec):
            raise InputError(f"MoE takes a LayerSpec, not {type(spec).__name__}; see LayerSpec.load")
        dtype = dtype or torch.get_default_dtype()
        model = DType.from_torch(dtype)
        if model is None or not model.computes:
            raise InputError(f"dtype is {dtype}; moec computes in bfloat16, float16 or float32")
        vocabulary = (spec.vocabulary or 2**17) if vocabulary is None else vocabulary
        if not isinstance(vocabulary, int) or vocabulary < 1:
            raise InputError(f"vocabulary must be a positive integer, not {vocabulary!r}")
        if not isinstance(losses, Losses | None):
            raise InputError(f"losses must be a moec.Losses, not {type(losses).__name__}")
        if packed and not spec.scales:
            raise InputError("packed=True needs a spec with a weight format, such as spec.quantized('fp8')")
        self.spec, self.losses, self.packed, self._dtype = spec, losses, False, dtype
        self.loss_scale: float | Tensor | None = None  # see `moec.scale_losses`
        self.account = Account()
        plain = spec.quantized("model")
        self.op = compile(plain, target, backend, simulate, recompute=recompute, batch_invariant=batch_invariant)
        # By entry point, and by whether the caller replays ids, which leaves the buffers unread.
        self._needs = {
            (entry, replayed): _weights(self.op.definition.graph(entry, ["ids"] * replayed))
            for entry in ("forward", "route", "experts")
            for replayed in (False, True)
        }
        graph = self.op.definition.graph()
        sharded = expert_parallel is not None or placement is not None
        home = "meta" if sharded or packed else device
        for name in _weights(graph):
            shape = [size or vocabulary for size in layout.expected_shape(graph, name)]
            tensor = torch.empty(shape, device=home, dtype=layout.usual_dtype(graph, name, model).to_torch())
            if name in _BUFFERS:
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, nn.Parameter(tensor))
        if packed:
            self._hold_packed(spec, pack_all(spec, {name: getattr(self, name) for name in packed_formats(spec)}))
        self.moec_tally = Tally(spec.choices, tensor.device, "selection_bias" if spec.selection_bias else None)
        if sharded:
            from moec.parallel.layer import distribute  # DTensor is slow to import

            self.op = distribute(self, self.op.definition, expert_parallel, placement, device)
            self.sharding = self.op.sharding
        elif packed and not (place := torch.empty(0, device=device)).is_meta:
            self.to_empty(device=place.device)
        self.moec_tally.move(next(self.parameters()).device)
        self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        layer: int,
        *,
        shard: tuple[int, int] = (0, 1),
        weights: str | None = None,
        activations: str | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """Layer `layer` of a model's folder or hub id, in eval mode. Quantised experts stay packed.

        `shard` is (index, count), for `spec.shard(count)`. `weights` converts the experts to another format, and
        "model" or `packed=False` decodes them. The other keywords are the constructor's; `dtype` is the model's own
        by default. With `expert_parallel`, a rank reads only its own experts.
        """
        from moec.checkpoints.layer import read_layer

        if options.get("packed") is False:
            if weights not in (None, "model"):
                raise InputError(f"packed=False asks for plain weights, and weights={weights!r} for packed ones")
            weights = "model"
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        experts = None
        if (ranks := options.get("expert_parallel")) is not None:
            from moec.parallel.layer import share_of

            experts, device = share_of(ranks, options.get("placement"), device, layer=layer, shard=shard)
        spec, tensors, dtype = read_layer(
            source,
            layer,
            experts=experts,
            shard=shard,
            weights=weights,
            activations=activations,
            device=device,
            dtype=dtype,
            revision=revision,
        )
        options.setdefault("packed", bool(spec.scales))
        if "hash_table" in tensors:
            options["vocabulary"] = len(tensors["hash_table"])
        made = cls(spec, device="meta", dtype=dtype, **options)
        tensors |= made._unpublished(tensors["router"])
        if made.sharding:
            made.sharding.adopt(made, tensors)
            made.moec_tally.move(tensors["router"].device)
        else:
            made.load_state_dict(tensors, assign=True)
        return made.eval()

    def _unpublished(self, router: Tensor) -> dict[str, Tensor]:
        """The first values of a subclass's own weights, which no checkpoint has."""
        return {}

    def _hold_packed(self, spec: LayerSpec, tensors: dict[str, Tensor]) -> None:
        """Take these codes and scales, in the formats of `spec`, in place of the plain weights."""
        self._dtype = self.get_parameter("down").dtype
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self.spec, self.packed = spec, True
        self.op = CompiledLayer(replace(self.op.definition, layer=spec))
        for key, names in self._needs.items():
            self._needs[key] = (*names, *(scale for scale in spec.scales if weight_of(scale) in names))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Matrices start as those of `nn.Linear` do, biases at zero, and scales at one."""
        if self.sharding:
            return self.sharding.reset(self._own("forward", {}), self._fill)
        for name in self._needs["forward", False]:
            self._fill(name, getattr(self, name))

    def _fill(self, name: str, tensor: Tensor, generator: torch.Generator | None = None) -> None:
        """`tensor` is the weight `name`, or some of its experts."""
        if tensor.is_meta:  # torch would import half a second's worth of modules, to do nothing
            return
        formats, weight = packed_formats(self.spec) if self.packed else {}, weight_of(name)
        if name in formats:
            random_codes(tensor, formats[name], generator)
        elif weight in formats:
            columns = getattr(self, weight).shape[-1] * formats[weight].per_byte
            bounds = torch.tensor([[-1.0, 1.0] * 64], device="cpu") * columns**-0.5
            parts = zip(formats[weight].parts, pack(bounds, formats[weight].name)[1:], strict=True)
            tensor.fill_(next(values[0, 0].item() for part, values in parts if weight + part.suffix == name))
        elif name == "hash_table":
            # Each row is a run, from a random place, of one shuffled cycle through the experts.
            choices, device = self.spec.choices, tensor.device
            starts = torch.randint(choices, (len(tensor), 1), device=device, generator=generator)
            places = (starts + torch.arange(self.spec.top_k, device=device)) % choices
            tensor.copy_(torch.randperm(choices, device=device, generator=generator)[places])
        elif name.endswith("bias"):
            tensor.zero_()
        elif name.endswith(("scale", "norm")):
            tensor.fill_(1)
        else:
            bound = tensor.shape[-1] ** -0.5
            tensor.uniform_(-bound, bound, generator=generator)

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, return_routing: bool = False, **extra: Tensor | None
    ) -> Any:
        """[..., hidden] to [..., hidden], and with `return_routing` a `Routing` too.

        `mask` is false for padding, which then counts towards no load or loss. `extra` may hold `residual`, `ids`,
        `token_ids` and `router_input`.
        """
        trains = self.training and training_pass()
        if not (trains or return_routing or self._always_routed):
            return self.op(x, **self._own("forward", extra), **extra)
        losses = self.losses if trains else None
        y, routing = self._routed(x, mask, return_routing or losses is not None, extra)
        if trains:
            self.moec_tally.add_routing(routing.ids, mask, routing.dropped)
        if losses is not None:
            loss = self._loss(losses, routing, mask)
            self.moec_tally.add_loss(loss)
            y = self.account.attach(y, loss, self.loss_scale)
        return (y, routing) if return_routing else y

    def _routed(self, x: Tensor, mask: Tensor | None, scored: bool, extra: Extra) -> tuple[Tensor, Routing]:
        y, *routing = self.op.with_routing(x, return_scores=scored, **self._own("forward", extra), **extra)
        return y, Routing(*routing)

    def _loss(self, losses: Losses, routing: Routing, mask: Tensor | None) -> Tensor:
        loss = routing.logits.new_zeros(())
        if losses.switch:
            counts = self.expert_load(losses.group).counts if losses.global_batch else None
            loss = loss + losses.switch * switch_loss(routing.scores, routing.ids, mask, counts)
        if losses.sequence:
            loss = loss + losses.sequence * sequence_loss(routing.scores, routing.ids, mask)
        if losses.z:
            loss = loss + losses.z * z_loss(routing.logits, mask)
        return loss

    def expert_load(self, group: dist.ProcessGroup | None = None) -> Load:
        """This layer's part of `moec.expert_load`."""
        return read([self.moec_tally], group)[0]

    def route(self, x: Tensor, *, return_logits: bool = False, **extra: Any) -> tuple[Tensor, ...]:
        """Each token's expert ids and gates, and with `return_logits` its logits."""
        return self.op.route(x, return_logits=return_logits, **self._own("route", extra), **extra)

    def moec_call(self, x: Tensor) -> tuple[CompiledLayer, str, dict[str, Tensor]]:
        """The op, entry point and tensors of a call with this `x`, for `moec.warmup`."""
        x = x.to(self._dtype) if self.packed else x
        extra = {"router_input": x} if self.spec.router_input else {}
        if self.spec.select == "hash":
            extra["token_ids"] = x.new_zeros(x.shape[:-1], dtype=torch.int64)
        return self.op, "forward", {"x": x, **self._own("forward", {}), **extra}

    def moec_entries(self, trains: bool) -> tuple[str, ...]:
        """The entry points that a plain call takes, in a training pass or outside one."""
        return ("forward" if not trains else "forward_with_ids" if self.losses is None else "forward_with_scores",)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "op" and isinstance(value, CompiledLayer) and value.definition.bundle:
            _check_bundle(self, value.definition.layer)
        super().__setattr__(name, value)

    def _own(self, entry: str, extra: Extra) -> Extra:
        own, names = own_parameters(self), self._needs[entry, extra.get("ids") is not None]
        return {name: own[name] if name in own else getattr(self, name) for name in names}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = [tensor for name, tensor in self.named_buffers(recurse=False) if name in _BUFFERS]
        self._dtype = converted_dtype(fn, self._dtype)
        super()._apply(keeping_dtypes(fn, buffers + packed_tensors(self)), recurse)
        self.moec_tally.move(next(self.parameters()).device)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.sharding:
            self.sharding.before_loading(self, state_dict, prefix, self.spec.scales)
        prepare_to_load(self, state_dict, prefix)
        table, own = state_dict.get(f"{prefix}hash_table"), self._buffers.get("hash_table")
        if isinstance(table, Tensor) and own is not None and table.dim() == 2 and len(table) != len(own):
            self._buffers["hash_table"] = own.new_empty(len(table), own.shape[1])  # a table brings its vocabulary
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.moec_tally.move(next(self.parameters()).device)
        # With assign=True, these have taken the checkpoint's dtypes. A model of any dtype may have an fp32 router.
        if (router := self._parameters.get("router")) is not None and router.itemsize == 2:
            self._dtype = router.dtype
        if self.spec.selection_bias:
            self.selection_bias: Tensor = self.selection_bias.float()

    def extra_repr(self) -> str:
        """A spec may name a format, and the layer still hold plain weights."""
        formats = summary.formats(self.spec) if self.packed else ""
        shard = "expert-parallel" if self.sharding else ""
        parts = [summary.sizes(self.op.definition), self.spec.activation, formats, shard]
        return ", ".join(filter(None, [*parts, *summary.options(self.op.definition)]))


def _check_bundle(layer: MoE, held: LayerSpec | Graph) -> None:
    """Another layer's kernels may take the same tensors, and would then give a wrong result in silence."""
    if layer.sharding or not isinstance(held, LayerSpec):
        raise InputError("only a bundle of a spec can be a layer's op, and not an expert-parallel layer's")
    theirs = held.quantized("model").to_dict()
    for field, own in layer.spec.quantized("model").to_dict().items():
        if theirs[field] != own and field != "vocabulary":
            raise InputError(f"the bundle has {field}={theirs[field]!r}, and this layer {field}={own!r}")


def _weights(graph: Graph) -> tuple[str, ...]:
    return tuple(keyword for keyword in layout.keywords(graph) if not layout.has_tokens(graph, keyword))
