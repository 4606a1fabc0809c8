"""Low-latency mode against the reference."""

import random
from collections.abc import Callable

import pytest
import torch
from ep_ranks import DEVICE, ON_GPU, Rank, needs_gpu, on_ranks
from ep_reference import assert_same, draw
from ep_steps import FORMS, LowLatency
from farput.ep import Buffer, EventOverlap


def random_steps(me: Rank, seeds: range, **options: object) -> None:
    """One buffer serves every shape, since shapes come with each call."""
    buffer = me.buffer(**options)
    for seed in seeds:
        choose = random.Random(-seed)
        form = list(FORMS)[seed % len(FORMS)]
        problem = draw(seed, me.size, hidden=512 * choose.randint(1, 3) * (form == "ue8m0"))
        step = LowLatency(buffer, problem)
        way = choose.choice([{}, {"return_recv_hook": True}, {"async_finish": True}])
        finish(*step.dispatch(form, **way), **way)
        finish(*step.combine(zero_copy=choose.random() < 0.5, **way), **way)
        step.check_dispatch()
        step.check_combine()


def finish(
    event: EventOverlap,
    hook: Callable[[], None] | None,
    return_recv_hook: bool = False,
    async_finish: bool = False,
) -> None:
    assert (hook is not None, event.event is not None) == (return_recv_hook, async_finish)
    with event:
        if hook:
            hook()


@on_ranks(1)
def test_one_rank(me: Rank) -> None:
    random_steps(me, range(8))


@on_ranks(3)
def test_random_shapes_and_routes(me: Rank) -> None:
    random_steps(me, range(100, 132))


@on_ranks(3)
def test_no_rank_has_a_token(me: Rank) -> None:
    buffer = me.buffer()
    for tokens in ([0, 0, 0], [0, 4, 0]):
        LowLatency(buffer, draw(1, me.size, max_tokens=4, tokens=tokens)).run()


@on_ranks(3)
def test_the_size_hint_is_enough_when_all_choose_one_rank(me: Rank) -> None:
    problem = draw(
        2, me.size, max_tokens=5, tokens=[5] * 3, hidden=7168, local_experts=16, top_k=16
    )
    for ids, weights in zip(problem.ids, problem.weights, strict=True):
        ids[:], weights[:] = torch.arange(16, 32), 0.25
    hint = Buffer.get_low_latency_rdma_size_hint(5, 7168, me.size, problem.experts)
    buffer = me.buffer(num_nvl_bytes=0, num_rdma_bytes=hint)
    for form in FORMS:
        LowLatency(buffer, problem).run(form)


@on_ranks(3)
def test_the_same_input_gives_the_same_rows_in_the_same_order(me: Rank) -> None:
    buffer, problem = me.buffer(), draw(3, me.size, max_tokens=40, tokens=[40, 33, 40], top_k=3)
    first = LowLatency(buffer, problem)
    first.run()
    for _ in range(3):
        again = LowLatency(buffer, problem)
        again.run()
        assert_same(again.experts().nan_to_num(), first.experts().nan_to_num())
        assert_same(again.combined, first.combined)


@on_ranks(3)
def test_two_operations_in_flight(me: Rank) -> None:
    buffer = me.buffer()
    for seed in range(0, 8, 2):
        shapes = {"max_tokens": 9, "hidden": 256, "local_experts": 3}
        a, b = (LowLatency(buffer, draw(seed + nth, me.size, **shapes)) for nth in range(2))
        _, a_dispatched = a.dispatch("rounded", return_recv_hook=True)
        _, b_dispatched = b.dispatch(return_recv_hook=True)
        a_dispatched()
        _, a_combined = a.combine(return_recv_hook=True)
        b_dispatched()
        _, b_combined = b.combine(return_recv_hook=True, zero_copy=seed == 2)
        for hook in (a_combined, b_combined) if seed < 4 else (b_combined, a_combined):
            hook()
        for step in (a, b):
            step.check_dispatch()
            step.check_combine()


@on_ranks(3)
def test_a_send_waits_for_nobody(me: Rank) -> None:
    step = LowLatency(me.buffer(), draw(4, me.size, tokens=[1, 1, 1]))
    # Processes on the CPU talk through host memory, where a combine waits for the peers' weights.
    for send in (step.dispatch, step.combine) if ON_GPU else (step.dispatch,):
        for turn in range(me.size):
            if turn == me.rank:
                _, hook = send(return_recv_hook=True)
            me.meet()
        hook()
        me.meet()
    step.check_dispatch()
    if ON_GPU:
        step.check_combine()


@on_ranks(3)
def test_inputs_may_change_between_a_send_and_its_hook(me: Rank) -> None:
    step = LowLatency(me.buffer(), draw(5, me.size, max_tokens=6, tokens=[6, 6, 6]))
    _, hook = step.dispatch(return_recv_hook=True)
    step.x.fill_(torch.nan)
    me.meet()
    hook()
    rows = step.experts()
    step.combined, _, hook = step.buffer.low_latency_combine(
        rows, step.ids, step.weights, step.handle, return_recv_hook=True
    )
    rows.fill_(torch.nan)
    me.meet()
    hook()
    step.check_dispatch()
    step.check_combine()


@on_ranks(3)
def test_a_handle_outlives_later_operations(me: Rank) -> None:
    buffer = me.buffer()
    steps = [LowLatency(buffer, draw(seed, me.size)) for seed in range(10, 14)]
    for step in steps:
        step.dispatch()
    for step in steps:
        out = torch.full_like(step.x, torch.nan)
        step.combine(out=out)
        assert step.combined is out
        step.check_combine()


@on_ranks(3)
def test_a_buffer_may_be_dropped_while_slower_ranks_read_it(me: Rank) -> None:
    step = LowLatency(Buffer(me.group, 0, 32 << 20, True), draw(7, me.size, tokens=[1, 1, 1]))
    _, hook = step.dispatch(return_recv_hook=True)
    if me.rank == 0:
        hook()
    me.meet()
    if me.rank != 0:
        hook()
    # Rank 0 has nothing left to wait for but the end of its buffer.
    del hook, step.buffer
    step.check_dispatch()


@on_ranks(3)
def test_statistics_add_up(me: Rank) -> None:
    step = LowLatency(me.buffer(), draw(6, me.size, max_tokens=7, tokens=[7, 7, 7], top_k=3))
    rows = torch.full((step.problem.local_experts,), 5, dtype=torch.int32, device=DEVICE)
    waits = torch.full((2, me.size), 1 << 40, device=DEVICE)
    for _ in range(2):
        step.dispatch(
            cumulative_local_expert_recv_stats=rows, dispatch_wait_recv_cost_stats=waits[0]
        )
        step.combine(combine_wait_recv_cost_stats=waits[1])
    assert_same(rows, 5 + 2 * step.counts)
    assert (waits >= 1 << 40).all() and (waits.amax(1) > 1 << 40).all()


@needs_gpu
@pytest.mark.parametrize("way", [{}, {"return_recv_hook": True}, {"async_finish": True}], ids=str)
@on_ranks(3)
def test_a_graph_replays_with_new_routes(me: Rank, way: dict[str, bool]) -> None:
    shapes = {"max_tokens": 8, "tokens": [8, 0, 5], "hidden": 512, "local_experts": 4, "top_k": 4}
    step = LowLatency(me.buffer(), draw(0, me.size, **shapes))
    step.run()
    # An odd number of operations, and eager ones between replays, upset a count of turns that
    # the host keeps.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        finish(*step.dispatch(**way), **way)
        finish(*step.dispatch("ue8m0", **way), **way)
        finish(*step.combine(zero_copy=not way, **way), **way)
    for seed in range(1, 7):
        step.refill(draw(seed, me.size, **shapes))
        graph.replay()
        step.check_dispatch()
        step.check_combine()
        if seed == 3:
            LowLatency(step.buffer, draw(seed, me.size, **shapes)).dispatch()


@needs_gpu
@on_ranks(3)
def test_one_rank_replays_a_graph_while_the_others_call(me: Rank) -> None:
    shapes = {"max_tokens": 8, "tokens": [8, 3, 5], "hidden": 256, "local_experts": 4, "top_k": 4}
    step = LowLatency(me.buffer(), draw(0, me.size, **shapes))
    step.run()

    def layer() -> None:
        step.dispatch(return_recv_hook=True)[1]()
        step.combine(return_recv_hook=True)[1]()

    if me.rank == 0:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            layer()
    for seed in range(1, 6):
        step.refill(draw(seed, me.size, **shapes))
        graph.replay() if me.rank == 0 else layer()
        step.check_combine()
        LowLatency(step.buffer, step.problem).dispatch()
