"""One rank's step of a layer in each mode, with every result checked against the reference."""

from collections.abc import Collection
from typing import Any

import ep_reference as reference
import torch
from ep_ranks import DEVICE
from ep_reference import Problem, assert_same, assert_sum
from farput.ep import Buffer
from torch import Tensor

Rows = Tensor | tuple[Tensor, Tensor]

# The arguments of `low_latency_dispatch` for each form of row.
FORMS = {
    "bfloat16": {"use_fp8": False},
    "fp8": {"use_fp8": True},
    "rounded": {"use_fp8": True, "round_scale": True},
    "ue8m0": {"use_fp8": True, "round_scale": True, "use_ue8m0": True},
}


class Step:
    """This rank's part of `problem`, of which the ranks in `masked` take no part."""

    def __init__(self, buffer: Buffer, problem: Problem, masked: Collection[int] = ()) -> None:
        self.buffer, self.problem, self.rank, self.masked = buffer, problem, buffer.rank, masked
        self.x, self.ids, self.weights = (
            each[self.rank].to(DEVICE, copy=True)
            for each in (problem.x, problem.ids, problem.weights)
        )

    def refill(self, problem: Problem) -> None:
        """Puts another problem of the same shapes into the same tensors, as a graph needs."""
        self.problem = problem
        self.x.copy_(problem.x[self.rank])
        self.ids.copy_(problem.ids[self.rank])
        self.weights.copy_(problem.weights[self.rank])


class LowLatency(Step):
    def dispatch(self, form: str = "bfloat16", **options: object) -> tuple[Any, Any]:
        """Returns the event and the hook."""
        shape, self.form = (self.problem.max_tokens, self.problem.experts), form
        self.rows, self.counts, self.handle, event, hook = self.buffer.low_latency_dispatch(
            self.x, self.ids, *shape, **FORMS[form], **options
        )
        return event, hook

    def experts(self) -> Tensor:
        """The experts' rows. Those past each expert's count are NaN, and must not be read."""
        rows = reference.from_fp8(*self.rows) if isinstance(self.rows, tuple) else self.rows
        mine = self.problem.experts_of(self.rank)
        gains = reference.gain(torch.arange(mine.start, mine.stop, device=DEVICE))
        is_spare = torch.arange(rows.shape[1], device=DEVICE) >= self.counts[:, None]
        rows = (rows.float() * gains[:, None, None]).bfloat16().contiguous()
        return rows.masked_fill_(is_spare[..., None], torch.nan)

    def combine(self, **options: object) -> tuple[Any, Any]:
        """Returns the event and the hook."""
        rows = self.experts()
        if options.get("zero_copy"):
            self.buffer.get_next_low_latency_combine_buffer(self.handle).copy_(rows)
            rows.fill_(torch.nan)
        self.combined, event, hook = self.buffer.low_latency_combine(
            rows, self.ids, self.weights, self.handle, **options
        )
        return event, hook

    def check_dispatch(self) -> None:
        problem, is_fp8 = self.problem, isinstance(self.rows, tuple)
        parts = [part.cpu() for part in (self.rows if is_fp8 else [self.rows])]
        counts, tokens, ranges = self.counts.cpu(), self.handle[0].cpu(), self.handle[1].cpu()
        room = problem.ranks * problem.max_tokens
        assert parts[0].shape == (problem.local_experts, room, problem.hidden)
        assert self.handle[2:5] == (problem.max_tokens, problem.hidden, problem.experts)
        if is_fp8:
            # A grouped matrix product reads the scales by these strides.
            words = problem.hidden // (512 if self.form == "ue8m0" else 128)
            assert self.rows[1].shape == (problem.local_experts, room, words)
            assert self.rows[1].transpose(1, 2).is_contiguous()
        for nth, expert in enumerate(problem.experts_of(self.rank)):
            places, sent = [], []
            for source, both in enumerate(ranges[nth].tolist()):
                first, count = divmod(both, 1 << 32)
                right = (problem.ids[source] == expert).nonzero()[:, 0].tolist()
                theirs = tokens[nth, first : first + count]
                assert sorted(theirs.tolist()) == ([] if source in self.masked else right)
                places += range(first, first + count)
                sent.append(problem.x[source][theirs.long()])
            assert sorted(places) == list(range(counts[nth])), "the rows are not packed"
            got = [part[nth][places] for part in parts]
            if is_fp8:
                reference.assert_cast(*got, torch.cat(sent), rounded=self.form != "fp8")
            else:
                assert_same(*got, torch.cat(sent))

    def check_combine(self) -> None:
        x = self.problem.x[self.rank]
        if self.form in ("rounded", "ue8m0"):
            scales = reference.scales_of(x, rounded=True)
            x = reference.from_fp8(reference.to_fp8(x, scales), scales)
        terms = reference.weighted_terms(self.problem, self.rank, x, self.masked)
        if self.form == "fp8":
            # A value near a tie may be cast either way, so this allows for the cast's own error.
            floor = reference.scales_of(x).repeat_interleave(reference.GROUP, -1) / 2**6
            slack = reference.weighted_terms(self.problem, self.rank, floor, self.masked)
            assert_sum(self.combined, torch.cat([terms, slack, -slack]), error=0.08)
        else:
            assert_sum(self.combined, terms)

    def run(self, form: str = "bfloat16", **options: object) -> None:
        self.dispatch(form)
        self.combine(**options)
        self.check_dispatch()
        self.check_combine()


class Normal(Step):
    def layout(self, **options: object) -> dict[str, Any]:
        """The layout, as arguments of `dispatch`."""
        names = ["num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert"]
        *arrays, self.event = self.buffer.get_dispatch_layout(
            self.ids, self.problem.experts, **options
        )
        return dict(zip([*names, "is_token_in_rank"], arrays, strict=True))

    def dispatch(self, x: Rows | None = None, **options: object) -> None:
        """Sends `x`, by default the problem's tokens, with their choices."""
        layout = {} if "is_token_in_rank" in options else self.layout()
        results = self.buffer.dispatch(
            self.x if x is None else x,
            topk_idx=self.ids,
            topk_weights=self.weights,
            **layout | options,
        )
        self.rows, self.got_ids, self.got_weights, self.per_expert, self.handle, self.event = (
            results
        )

    def experts(self) -> Tensor:
        """Each row's weighted sum over this rank's experts."""
        gains = reference.gain(self.got_ids + self.problem.experts_of(self.rank).start)
        factors = (gains * self.got_weights).where(self.got_ids >= 0, 0)
        return (self.rows.float() * factors.sum(1, keepdim=True)).bfloat16()

    def combine(self, **options: object) -> None:
        self.combined, self.combined_weights, self.event = self.buffer.combine(
            self.experts(), self.handle, **options
        )

    def check_dispatch(self, alignment: int = 1, worst: int = 0) -> None:
        right = reference.received(self.problem, self.rank, self.masked)
        count = len(right.ids)
        assert len(self.rows) == len(self.got_ids) == len(self.got_weights) == (worst or count)
        assert_same(self.rows[:count], right.rows_of(self.problem.x))
        assert_same(self.got_ids[:count], right.ids)
        assert_same(self.got_weights[:count], right.weights)
        assert (self.got_ids[count:] == -1).all()
        aligned = [-(-rows // alignment) * alignment for rows in right.per_expert]
        assert self.per_expert == ([] if worst else aligned)

    def check_combine(self, *biases: Tensor) -> None:
        x = self.problem.x[self.rank]
        terms = reference.weighted_terms(self.problem, self.rank, x, self.masked)
        # The reference rounds each expert's row, and `experts` rounds their sum.
        assert_sum(self.combined, torch.cat([terms, *(b.cpu()[None] for b in biases)]), 2**-6)

    def run(self) -> None:
        self.dispatch()
        self.combine()
        self.check_dispatch()
        self.check_combine()
