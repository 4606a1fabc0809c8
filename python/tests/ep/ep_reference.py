"""Dispatch and combine in plain PyTorch, on seeded random problems.

Every rank draws the inputs of all ranks from the seed, so it knows the right answer without
talking to any. All of this runs on the CPU.
"""

import random
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

# Channels that share one FP8 scale, and the largest value that FP8 holds.
GROUP = 128
FP8_MAX = 448


@dataclass
class Problem:
    """One step's inputs. Each list has an entry for every rank."""

    max_tokens: int
    hidden: int
    experts: int
    x: list[Tensor]
    ids: list[Tensor]
    weights: list[Tensor]

    @property
    def ranks(self) -> int:
        return len(self.x)

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    def experts_of(self, rank: int) -> range:
        return range(rank * self.local_experts, (rank + 1) * self.local_experts)

    def goes_to(self, source: int, rank: int) -> Tensor:
        """Which of the source's choices are experts of `rank`: bool [tokens, top_k]."""
        return self.ids[source].div(self.local_experts, rounding_mode="floor") == rank


def draw(
    seed: int,
    ranks: int,
    *,
    max_tokens: int | None = None,
    tokens: list[int] | None = None,
    hidden: int | None = None,
    local_experts: int | None = None,
    top_k: int | None = None,
) -> Problem:
    """A problem in which all that is not given is random: shapes, skew and dropped choices."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    max_tokens = max_tokens or choose.randint(1, 19)
    hidden = hidden or GROUP * choose.choice([1, 2, 3, 4, 5, 8, 11])
    experts = ranks * (local_experts or choose.randint(1, 9))
    top_k = top_k or min(experts, choose.choice([1, 2, 3, 6, 8, 11, 16]))
    if tokens is None:
        sizes = [0, max_tokens, max_tokens]
        tokens = [choose.choice([*sizes, choose.randint(1, max_tokens)]) for _ in range(ranks)]
    # With a large skew all tokens want the same experts, and the others stay empty.
    popularity = torch.randn(experts, generator=generator) * choose.choice([0, 0, 1, 100])
    dropping = choose.choice([0, 0.1, 0.7])

    problem = Problem(max_tokens, hidden, experts, [], [], [])
    for count in tokens:
        # Groups differ widely in size, so a scale that is given to the wrong group shows.
        size = 4.0 ** torch.randint(-9, 4, (count, hidden // GROUP, 1), generator=generator)
        x = torch.randn(count, hidden // GROUP, GROUP, generator=generator) * size
        scores = torch.randn(count, experts, generator=generator) + popularity
        dropped = torch.rand(count, top_k, generator=generator) < dropping
        weights = torch.randn(count, top_k, generator=generator)
        problem.x.append(x.flatten(1).bfloat16())
        problem.ids.append(scores.topk(top_k).indices.masked_fill(dropped, -1))
        problem.weights.append(weights.masked_fill(dropped, torch.nan))
    return problem


def gain(expert: Tensor) -> Tensor:
    """The tests' expert multiplies its rows by this, so a row from the wrong expert shows."""
    return 0.5 + (expert * 37 % 101) / 64


def scales_of(x: Tensor, rounded: bool = False) -> Tensor:
    """The scale of each group of channels: float32 [rows, hidden / 128]."""
    scales = x.float().unflatten(-1, (-1, GROUP)).abs().amax(-1).clamp(min=1e-4) / FP8_MAX
    return scales.double().log2().ceil().exp2().float() if rounded else scales


def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    scaled = x.float() / scales.repeat_interleave(GROUP, -1)
    return scaled.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def unpacked(scales: Tensor) -> Tensor:
    """Scales as float32. Those in int32 are four exponents to a word."""
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> shift & 255 for shift in (0, 8, 16, 24)], -1)
        return (exponents.flatten(-2) << 23).view(torch.float32)
    return scales


def from_fp8(values: Tensor, scales: Tensor) -> Tensor:
    return (values.float() * unpacked(scales).repeat_interleave(GROUP, -1)).bfloat16()


def assert_same(actual: Tensor, expected: Tensor) -> None:
    if expected.dtype == actual.dtype == torch.float8_e4m3fn:
        actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


def assert_cast(values: Tensor, scales: Tensor, x: Tensor, rounded: bool) -> None:
    """Checks an FP8 cast of `x`. A division may be off in its last bits, but nothing else."""
    right = scales_of(x, rounded)
    torch.testing.assert_close(unpacked(scales), right, rtol=1e-6, atol=0)
    low, high = (to_fp8(x, right * factor).float() for factor in (1 + 1e-6, 1 - 1e-6))
    assert ((values.float() == low) | (values.float() == high)).all(), "a value is cast wrongly"


def assert_sum(actual: Tensor, terms: Tensor, error: float = 2**-7) -> None:
    """Checks a sum of `terms` over their first dimension, which may have been rounded twice."""
    assert (actual.dtype, actual.shape) == (torch.bfloat16, terms.shape[1:])
    terms = terms.double()
    is_right = (actual.cpu().double() - terms.sum(0)).abs() <= error * terms.abs().sum(0)
    assert is_right.all(), f"tokens {(~is_right).any(-1).nonzero().flatten().tolist()} are wrong"


def weighted_terms(problem: Problem, rank: int, x: Tensor, masked: Collection[int] = ()) -> Tensor:
    """What each choice adds to the tokens `x` of `rank`: [top_k, tokens, hidden]."""
    ids = problem.ids[rank]
    counts = ids >= 0
    for gone in masked:
        counts &= ~problem.goes_to(rank, gone)
    outputs = (x.float() * gain(ids).T[..., None]).bfloat16()
    return outputs.double() * problem.weights[rank].where(counts, 0).T[..., None]


@dataclass
class Received:
    """What a normal dispatch brings to one rank."""

    # For each source, the tokens that it sends.
    tokens: list[Tensor]
    ids: Tensor
    weights: Tensor
    per_expert: list[int]

    def rows_of(self, arrays: list[Tensor]) -> Tensor:
        return torch.cat([array[sent] for array, sent in zip(arrays, self.tokens, strict=True)])


def received(problem: Problem, rank: int, masked: Collection[int] = ()) -> Received:
    tokens, ids, weights = [], [], []
    for source in range(problem.ranks):
        here = problem.goes_to(source, rank) & (source not in masked)
        sent = here.any(1).nonzero().flatten()
        tokens.append(sent)
        ids.append((problem.ids[source] % problem.local_experts).where(here, -1)[sent])
        weights.append(problem.weights[source].where(here, 0)[sent])
    per_expert = [int((torch.cat(ids) == nth).sum()) for nth in range(problem.local_experts)]
    return Received(tokens, torch.cat(ids), torch.cat(weights), per_expert)
