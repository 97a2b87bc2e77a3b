"""The two ways that tokens reach their experts' ranks, and that the results come back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag

from moec.errors import InputError
from moec.parallel.group import disagreement, talking
from moec.parallel.placement import Seating

_ALIGNMENT = 16  # what TMA needs of an address and of a row's stride
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

Wait = Callable[[], list[Tensor]]


def parcel(like: Sequence[Tensor], rows: int) -> tuple[Tensor, list[Tensor]]:
    """Bytes whose rows each hold a row of every tensor, so that one collective moves them all, and a view for each."""
    sizes = [tensor.shape[-1] * tensor.itemsize for tensor in like]
    padded = [size + -size % _ALIGNMENT for size in sizes] if len(like) > 1 else sizes
    raw = like[0].new_empty((rows, sum(padded)), dtype=torch.uint8)
    starts = accumulate(padded, initial=0)
    return raw, [raw[:, at : at + size].view(one.dtype) for one, at, size in zip(like, starts, sizes, strict=False)]


class Exchange(ABC):
    """One call's traffic. `out` and `back` are each other's transposes, and both return at once, with a way to wait."""

    sending: list[int]  # rows to each rank, this one included
    receiving: list[int]
    wanted: list[bool]  # whether any rank needs the gradient of each dispatched value, and lastly of a weight

    def __init__(self, group: dist.ProcessGroup, seating: Seating, ids: Tensor) -> None:
        self.group, self.seating, self.tokens = group, seating, len(ids)
        self.seats = seating.seats(ids, group.rank())
        self.sent_bytes: list[int] = []  # to other ranks, in each transfer so far

    def out(self, values: Sequence[Tensor], with_ids: bool = False) -> Wait:
        """Values [token, a] to the ranks that need them, and `with_ids` each rank's own ids after them."""
        like = [*values, *[self.seats.new_empty((0, self.seats.shape[1]), dtype=torch.int32)] * with_ids]
        raw, views = parcel(like, sum(self.sending))
        for value, view in zip(values, views, strict=False):
            self.spread(value, view)
        if with_ids:
            self.write_ids(views[-1])
        return self._start("the dispatch", raw, like, self.sending, self.receiving)

    def back(self, values: Sequence[Tensor]) -> Wait:
        """The visitors' values to their tokens, where they are summed."""
        if len(values) == 1:
            raw = values[0].contiguous().view(-1).view(torch.uint8).view(-1, values[0].shape[1] * values[0].itemsize)
        else:
            raw, views = parcel(values, len(values[0]))
            for value, view in zip(values, views, strict=True):
                view.copy_(value)
        wait = self._start("the return", raw, values, self.receiving, self.sending)
        return lambda: [self.total(rows) for rows in wait()]

    def _start(self, what: str, raw: Tensor, like: Sequence[Tensor], sending: list[int], receiving: list[int]) -> Wait:
        arriving, views = parcel(like, sum(receiving))
        self.sent_bytes.append((len(raw) - sending[self.group.rank()]) * raw.shape[1])
        with talking(what):
            work = dist.all_to_all_single(arriving, raw, receiving, sending, self.group, async_op=True)
        assert work is not None

        def wait() -> list[Tensor]:
            with talking(what):
                work.wait()
            return views

        return wait

    @abstractmethod
    def spread(self, value: Tensor, rows: Tensor) -> None:
        """Copy each token's value into its outgoing rows."""

    @abstractmethod
    def write_ids(self, rows: Tensor) -> None: ...

    @abstractmethod
    def total(self, rows: Tensor) -> Tensor:
        """Each token's sum over its rows, in fp32 and in a fixed order."""


class ExactExchange(Exchange):
    """One row for each token and rank that it needs. The ranks first swap their counts, which the host reads."""

    def __init__(
        self, group: dist.ProcessGroup, seating: Seating, ids: Tensor, values: Sequence[Tensor], wanted: list[bool]
    ) -> None:
        super().__init__(group, seating, ids)
        ranks = group.size()
        needs = ids.new_zeros((len(ids), ranks + 1), dtype=torch.bool).scatter_(1, seating.owners[self.seats], True)
        needs = needs[:, :ranks]

        # Ranks that differed in these would hang, or misread each other's bytes.
        facts = [torch.is_grad_enabled(), *wanted, *(_DTYPES.index(value.dtype) for value in values)]
        headers = torch.tensor([[0, *facts]] * ranks, dtype=torch.int32, device=ids.device)
        headers[:, 0] = needs.sum(0)
        theirs = torch.empty_like(headers)
        with talking("counting the tokens"):
            dist.all_to_all_single(theirs, headers, group=group)
            self.sending, self.receiving, enabled, *columns = torch.cat([headers[:, :1], theirs], 1).T.tolist()
        self.sent_bytes.append((ranks - 1) * headers[0].nbytes)
        self.wanted = [any(column) for column in columns[: len(wanted)]]
        self._check(enabled, columns[len(wanted) :])

        self.targets, self.sources = needs.T.nonzero(as_tuple=True)
        self.by_token = self.sources.argsort(stable=True)
        copies = needs.sum(1)
        self.starts = copies.cumsum(0) - copies

    def _check(self, enabled: list[int], dtypes: list[list[int]]) -> None:
        if (any(self.wanted) and not all(enabled)) or any(len(set(column)) > 1 for column in dtypes):
            facts = {
                rank: {
                    "dtype": " and ".join(str(_DTYPES[column[place]]) for column in dtypes),
                    "torch.is_grad_enabled()": bool(enabled[place]),
                }
                for place, rank in enumerate(dist.get_process_group_ranks(self.group))
            }
            raise InputError(disagreement(facts))

    def spread(self, value: Tensor, rows: Tensor) -> None:
        torch.index_select(value, 0, self.sources, out=rows)

    def write_ids(self, rows: Tensor) -> None:
        rows.copy_(self.seating.local[self.targets[:, None], self.seats[self.sources]])

    def total(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return rows.new_zeros(self.tokens, rows.shape[1])
        return embedding_bag(self.by_token, rows, self.starts, mode="sum")


class FixedExchange(Exchange):
    """`room` rows between every two ranks, whatever the routing, so that the host reads nothing."""

    def __init__(self, group: dist.ProcessGroup, seating: Seating, ids: Tensor, room: int, wanted: list[bool]) -> None:
        if len(ids) > room:
            raise InputError(f"this call has {len(ids)} tokens, and fixed_exchange has max_tokens={room}")
        super().__init__(group, seating, ids)
        self.sending = self.receiving = [room] * group.size()
        self.wanted = wanted

    def _by_rank(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (len(self.sending), -1))[:, : self.tokens]

    def spread(self, value: Tensor, rows: Tensor) -> None:
        self._by_rank(rows).copy_(value)  # the rows after these have no ids, so no kernel reads them

    def write_ids(self, rows: Tensor) -> None:
        if self.tokens < self.sending[0]:
            rows.fill_(-1)
        self._by_rank(rows).copy_(self.seating.local[:, self.seats])

    def total(self, rows: Tensor) -> Tensor:
        return self._by_rank(rows).sum(0, dtype=torch.float32).to(rows.dtype)
