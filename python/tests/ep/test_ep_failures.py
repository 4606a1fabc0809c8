"""Ranks that die or fall silent.

No test here races a deadline: a short one is used only where every peer is meant to be masked.
"""

import farput
import pytest
import torch
from ep_ranks import DEVICE, PATIENCE, Rank, needs_gpu, on_ranks
from ep_reference import draw
from ep_steps import LowLatency, Normal
from farput.ep import Buffer

SHAPES = {"max_tokens": 9, "tokens": [9, 7, 5], "hidden": 256, "local_experts": 2, "top_k": 4}
MODES = pytest.mark.parametrize("mode", [LowLatency, Normal])
Mode = type[LowLatency | Normal]


def masked(buffer: Buffer) -> set[int]:
    status = torch.full((buffer.group_size,), 7, dtype=torch.int32, device=DEVICE)
    buffer.low_latency_query_mask_buffer(status)
    assert set(status.tolist()) <= {0, 1}
    return set(status.nonzero().flatten().tolist())


def die_if(me: Rank, victim: int) -> None:
    me.meet()
    if me.rank == victim:
        me.die()


@pytest.mark.parametrize(("mode", "victim"), [(LowLatency, 0), (Normal, 1)])
@on_ranks(3, deadly=True)
def test_survivors_mask_a_killed_rank(me: Rank, mode: Mode, victim: int) -> None:
    # This deadline outlasts the test, so only the death itself can mask the rank.
    buffer = me.buffer(enable_shrink=True, timeout=2 * PATIENCE)
    mode(buffer, draw(0, me.size, **SHAPES)).run()
    assert masked(buffer) == set()
    die_if(me, victim)
    for seed in range(1, 5):
        mode(buffer, draw(seed, me.size, **SHAPES), {victim}).run()
        assert masked(buffer) == {victim}


@MODES
@on_ranks(3, deadly=True)
def test_a_rank_dies_between_dispatch_and_combine(me: Rank, mode: Mode) -> None:
    buffer = me.buffer(enable_shrink=True, timeout=2 * PATIENCE)
    step = mode(buffer, draw(0, me.size, **SHAPES))
    step.dispatch()
    step.check_dispatch()
    die_if(me, 2)
    step.masked = {2}
    step.combine()
    step.check_combine()


@needs_gpu
@on_ranks(3, deadly=True)
def test_a_graph_goes_on_without_a_killed_rank(me: Rank) -> None:
    buffer = me.buffer(enable_shrink=True, timeout=2 * PATIENCE)
    fast, wide = (mode(buffer, draw(0, me.size, **SHAPES)) for mode in (LowLatency, Normal))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fast.dispatch("rounded")
        fast.combine()
        wide.dispatch(num_worst_tokens=21)
        wide.combine()
    for seed in range(1, 6):
        if seed == 3:
            die_if(me, 1)
            fast.masked = wide.masked = {1}
        for step in (fast, wide):
            step.refill(draw(seed, me.size, **SHAPES))
        graph.replay()
        fast.check_dispatch()
        fast.check_combine()
        wide.check_dispatch(worst=21)
        wide.check_combine()


@MODES
@on_ranks(3, deadly=True)
def test_without_shrinking_a_death_raises_and_names_the_rank(me: Rank, mode: Mode) -> None:
    buffer = me.buffer()
    step = mode(buffer, draw(0, me.size, **SHAPES))
    step.run()
    die_if(me, 1)
    with pytest.raises(farput.PeerFailedError) as caught:
        step.dispatch()
        me.synchronize()
        buffer.check()
    assert caught.value.pe == 1
    with pytest.raises(farput.PeerFailedError):
        step.dispatch()


@MODES
@on_ranks(3)
def test_silent_ranks_are_masked_at_the_deadline(me: Rank, mode: Mode) -> None:
    # With one block, no block of this rank can be late for another.
    buffer = me.buffer(enable_shrink=True, timeout=0.05, multiprocessors=1)
    if me.rank == 1:
        for seed in range(3):
            mode(buffer, draw(seed, me.size, **SHAPES), {0, 2}).run()
            assert masked(buffer) == {0, 2}
    me.meet()


@MODES
@on_ranks(3)
def test_a_rank_that_is_masked_by_hand_is_left_out(me: Rank, mode: Mode) -> None:
    buffer = me.buffer(enable_shrink=True, timeout=2 * PATIENCE)
    if me.rank != 2:
        for rank, mask in ((1 - me.rank, True), (2, True), (1 - me.rank, False)):
            buffer.low_latency_update_mask_buffer(rank, mask)
        assert masked(buffer) == {2}
    me.meet()
    if me.rank != 2:
        mode(buffer, draw(0, me.size, **SHAPES), {2}).run()
    me.meet()


@on_ranks(3)
def test_cleaning_the_masks_forgets_a_send_that_was_never_received(me: Rank) -> None:
    buffer = me.buffer(enable_shrink=True, timeout=2 * PATIENCE)
    if me.rank == 0:
        LowLatency(buffer, draw(0, me.size, **SHAPES)).dispatch(return_recv_hook=True)
    for turn in reversed(range(me.size)):
        me.meet()
        if turn == me.rank:
            buffer.low_latency_clean_mask_buffer()
    me.meet()
    for seed in range(1, 4):
        LowLatency(buffer, draw(seed, me.size, **SHAPES)).run()
