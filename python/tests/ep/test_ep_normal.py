"""Normal mode against the reference."""

import random

import ep_reference as reference
import torch
from ep_ranks import DEVICE, Rank, needs_gpu, on_ranks
from ep_reference import assert_same, draw
from ep_steps import Normal
from farput.ep import Buffer, Config


def random_steps(me: Rank, seeds: range, **options: object) -> None:
    buffer = me.buffer(**options)
    for seed in seeds:
        choose = random.Random(-seed)
        step = Normal(buffer, draw(seed, me.size, max_tokens=choose.choice([3, 40, 150])))
        alignment, config = choose.choice([1, 4, 128]), choose.choice([None, Config(2), Config(6)])
        worst = choose.choice([0, 0, me.size * step.problem.max_tokens + 1])
        biases = [torch.randn_like(step.x) for _ in range(seed % 3)]
        way = {"async_finish": choose.random() < 0.5, "config": config}

        step.dispatch(expert_alignment=alignment, num_worst_tokens=worst, **way)
        with step.event:
            assert (step.event.event is not None) == way["async_finish"]
        step.check_dispatch(alignment, worst)
        bias = biases[0] if len(biases) == 1 else tuple(biases) or None
        step.combine(topk_weights=step.got_weights, bias=bias, **way)
        with step.event:
            assert (step.event.event is not None) == way["async_finish"]
        step.check_combine(*biases)
        assert_same(step.combined_weights, step.weights.where(step.ids >= 0, 0))


@on_ranks(1)
def test_one_rank(me: Rank) -> None:
    random_steps(me, range(6))


@on_ranks(3)
def test_random_shapes_and_routes(me: Rank) -> None:
    random_steps(me, range(200, 224))


@on_ranks(3)
def test_the_layout_and_the_handles_matrix(me: Rank) -> None:
    buffer, ranks = me.buffer(), range(me.size)
    for seed in range(4):
        step = Normal(buffer, problem := draw(seed, me.size))
        layout = step.layout()
        in_rank = [torch.stack([problem.goes_to(s, r).any(1) for r in ranks], 1) for s in ranks]
        ids = problem.ids[me.rank]
        assert_same(layout["is_token_in_rank"], in_rank[me.rank])
        assert_same(layout["num_tokens_per_rank"], in_rank[me.rank].sum(0).int())
        per_expert = ids[ids >= 0].bincount(minlength=problem.experts)
        assert_same(layout["num_tokens_per_expert"], per_expert.int())
        assert layout["num_tokens_per_rdma_rank"] is None
        step.dispatch(**layout)
        assert_same(step.handle[0], torch.stack([each.sum(0) for each in in_rank]).cumsum(0).int())


@on_ranks(3)
def test_far_more_tokens_than_the_buffer_holds(me: Rank) -> None:
    hint = Buffer.get_dispatch_config(me.size).get_nvl_buffer_size_hint(2 * 512, me.size)
    tokens = [3000, 0, 1111]
    problem = draw(7, me.size, tokens=tokens, hidden=512, local_experts=2, top_k=2)
    for size in (hint, 1 << 18):
        Normal(
            me.buffer(num_nvl_bytes=size, num_rdma_bytes=0, low_latency_mode=False), problem
        ).run()


@on_ranks(3)
def test_no_rank_has_a_token(me: Rank) -> None:
    buffer = me.buffer()
    for tokens in ([0, 0, 0], [0, 0, 1]):
        Normal(buffer, draw(1, me.size, tokens=tokens)).run()


@on_ranks(3)
def test_fp8_with_each_layout_of_scales(me: Rank) -> None:
    problem = draw(8, me.size, tokens=[21, 0, 9], hidden=1024, top_k=3)
    step, right = Normal(me.buffer(), problem), reference.received(problem, me.rank)
    scales = [reference.scales_of(x) for x in problem.x]
    values = [reference.to_fp8(*pair) for pair in zip(problem.x, scales, strict=True)]
    packed = [each.view(torch.int32)[:, :2] for each in scales]
    for sent in (scales, packed):
        for arrange in (torch.Tensor.contiguous, lambda rows: rows.T.contiguous().T):
            step.dispatch((values[me.rank].to(DEVICE), arrange(sent[me.rank].to(DEVICE))))
            assert_same(step.rows[0], right.rows_of(values))
            assert_same(step.rows[1], right.rows_of(sent))


@on_ranks(3)
def test_a_handle_routes_other_rows_later(me: Rank) -> None:
    buffer = me.buffer()
    steps = [Normal(buffer, draw(seed, me.size)) for seed in range(20, 24)]
    for step in steps:
        step.dispatch(config=Config(4))
    for step in steps:
        wider = [torch.cat([x, -x], 1) for x in step.problem.x]
        rows, *middle, _ = buffer.dispatch(wider[me.rank].to(DEVICE), step.handle, config=Config(2))
        assert middle == [None] * 4
        assert_same(rows, reference.received(step.problem, me.rank).rows_of(wider))
        step.combine()
        step.check_combine()


@needs_gpu
@on_ranks(3)
def test_events_order_the_streams(me: Rank) -> None:
    """The tokens are written late, and freed memory is overwritten early."""
    buffer = me.buffer()
    for seed, on_comm_stream in enumerate([False, True] * 2):
        step = Normal(buffer, draw(seed, me.size, tokens=[300] * 3, hidden=1024, top_k=3))
        layout, x = step.layout(), torch.zeros_like(step.x)
        torch.cuda._sleep(20_000_000)
        x.copy_(step.x)
        step.dispatch(
            x,
            **layout,
            num_worst_tokens=900,
            previous_event=Buffer.capture() if seed else None,
            async_finish=True,
            allocate_on_comm_stream=on_comm_stream,
        )
        del x
        for _ in range(3):
            torch.full_like(step.x, torch.nan)
        step.event.current_stream_wait()
        step.check_dispatch(worst=900)


@needs_gpu
@on_ranks(3)
def test_a_graph_replays_with_new_routes(me: Rank) -> None:
    shapes = {"tokens": [30, 0, 11], "hidden": 256, "local_experts": 4, "top_k": 4}
    step = Normal(me.buffer(), draw(0, me.size, **shapes))
    step.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step.dispatch(num_worst_tokens=41)
        step.combine()
    for seed in range(1, 5):
        step.refill(draw(seed, me.size, **shapes))
        graph.replay()
        step.check_dispatch(worst=41)
        step.check_combine()
