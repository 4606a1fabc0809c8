"""The calls that vLLM 0.36.0 and SGLang 1.0.1 make, in their order and with their spelling.

Neither engine runs here. The arguments are as read in their sources, but for smaller sizes.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import ep_reference as reference
import farput.ep
import torch
from ep_ranks import DEVICE, PATIENCE, Rank, on_ranks
from ep_reference import assert_same, draw
from ep_steps import LowLatency, Normal
from test_ep_failures import masked

MAX_TOKENS, HIDDEN, LOCAL_EXPERTS = 8, 2048, 4
SHAPES = {"max_tokens": MAX_TOKENS, "hidden": HIDDEN, "local_experts": LOCAL_EXPERTS, "top_k": 6}


def import_deep_ep() -> ModuleType:
    farput.ep.provide_deep_ep()
    import deep_ep

    return deep_ep


def vllm_low_latency_buffer(me: Rank, fault_tolerant: bool) -> farput.ep.Buffer:
    deep_ep = import_deep_ep()
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=MAX_TOKENS,
        hidden=HIDDEN,
        num_ranks=me.size,
        num_experts=me.size * LOCAL_EXPERTS,
    )
    return deep_ep.Buffer(
        group=me.group,
        num_nvl_bytes=1 << 24,
        num_rdma_bytes=hint,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL_EXPERTS,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=fault_tolerant,
    )


@on_ranks(3)
def test_vllm_low_latency_with_two_batches_on_two_threads(me: Rank) -> None:
    buffer = vllm_low_latency_buffer(me, fault_tolerant=False)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for layer, form in enumerate(["bfloat16", "fp8", "ue8m0"]):
            steps = [LowLatency(buffer, draw(2 * layer + n, me.size, **SHAPES)) for n in range(2)]
            hooks = {}

            def dispatch(step: LowLatency, form: str = form, hooks: dict = hooks) -> None:
                _, hooks[step] = step.dispatch(form, async_finish=False, return_recv_hook=True)

            def combine(step: LowLatency, layer: int = layer, hooks: dict = hooks) -> None:
                hooks[step]()
                _, hooks[step] = step.combine(
                    async_finish=False,
                    zero_copy=False,
                    return_recv_hook=layer > 0,
                    out=torch.empty_like(step.x),
                )

            def finish(step: LowLatency, hooks: dict = hooks) -> None:
                if hooks[step]:
                    hooks[step]()
                step.check_dispatch()
                step.check_combine()

            for phase in (dispatch, combine, finish):
                for thread, step in zip((first, second), steps, strict=True):
                    thread.submit(phase, step).result()
    buffer.destroy()


@on_ranks(3)
def test_vllm_recovers_by_zeroing_the_raw_buffer(me: Rank) -> None:
    buffer = vllm_low_latency_buffer(me, fault_tolerant=True)
    for fault in range(3):
        LowLatency(buffer, draw(fault, me.size, **SHAPES)).run("fp8")
        assert masked(buffer) == set()
        me.meet()
        # One rank stalls, so the ranks have made different numbers of calls when they recover.
        if me.rank != fault:
            buffer.low_latency_update_mask_buffer(fault, True)
            step = LowLatency(buffer, draw(10 + fault, me.size, **SHAPES), {fault})
            step.run()
            for _ in range(fault):
                step.dispatch()
        me.meet()
        # Each rank recovers by itself, and then they all make a new process group.
        for turn in range(me.size):
            if turn == me.rank:
                raw = buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True)
                assert raw.numel() > 0
                raw.zero_()
                me.synchronize()
                buffer.low_latency_clean_mask_buffer()
            me.meet()
    LowLatency(buffer, draw(20, me.size, **SHAPES)).run()
    buffer.destroy()


@on_ranks(3)
def test_vllm_high_throughput(me: Rank) -> None:
    deep_ep = import_deep_ep()
    buffer = deep_ep.Buffer(
        group=me.group,
        num_nvl_bytes=1 << 24,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )
    deep_ep.Buffer.set_num_sms(20)
    for layer, tokens in enumerate([[40, 3, 17], [0, 0, 1], [9, 9, 0]]):
        step = Normal(buffer, draw(layer, me.size, tokens=tokens, **SHAPES))
        previous = deep_ep.Buffer.capture() if layer else None
        streams = {"previous_event": previous, "allocate_on_comm_stream": False}
        layout = step.layout(async_finish=False, **streams)
        assert step.event.event is None
        config = deep_ep.Buffer.get_dispatch_config(me.size) if layer else None
        streams["async_finish"] = layer == 2
        step.dispatch(handle=None, **layout, expert_alignment=1, config=config, **streams)
        if step.event.event is not None:
            step.event.current_stream_wait()
        step.check_dispatch()
        rows = step.experts()
        step.combined, _, event = buffer.combine(
            x=rows,
            handle=step.handle,
            topk_weights=None,
            config=deep_ep.Buffer.get_combine_config(me.size),
            **streams | {"previous_event": deep_ep.Buffer.capture() if layer else None},
        )
        if event.event is not None:
            event.current_stream_wait()
        step.check_combine()
    buffer.destroy()


@on_ranks(3)
def test_sglang_switches_one_buffer_between_modes(me: Rank) -> None:
    import_deep_ep()
    from deep_ep import Buffer, Config

    experts = me.size * LOCAL_EXPERTS
    configs = [Buffer.get_dispatch_config(me.size), Config(num_sms=Buffer.num_sms)]
    nvl = max(config.get_nvl_buffer_size_hint(2 * HIDDEN, me.size) for config in configs)
    rdma = max(config.get_rdma_buffer_size_hint(2 * HIDDEN, me.size) for config in configs)
    rdma = max(rdma, Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, me.size, experts))
    buffer = Buffer(
        me.group, nvl, rdma, low_latency_mode=True, num_qps_per_rank=10, allow_mnnvl=True
    )
    assert (buffer.group_size, buffer.low_latency_mode) == (me.size, True)

    for request, overlap in enumerate([False, True]):
        step = Normal(buffer, problem := draw(request, me.size, tokens=[50, 0, 21], **SHAPES))
        scales = [reference.scales_of(x) for x in problem.x]
        values = [reference.to_fp8(*pair) for pair in zip(problem.x, scales, strict=True)]
        x = values[me.rank].to(DEVICE), scales[me.rank].to(DEVICE).T.contiguous().T
        streams = {"async_finish": overlap, "allocate_on_comm_stream": overlap}
        layout = step.layout(previous_event=Buffer.capture() if overlap else None, **streams)
        step.dispatch(x, **layout, previous_event=step.event, expert_alignment=128, **streams)
        with step.event:
            right = reference.received(problem, me.rank)
        assert_same(step.rows[0], right.rows_of(values))
        assert_same(step.rows[1], right.rows_of(scales))
        assert step.per_expert == [128 * (rows > 0) for rows in right.per_expert]
        step.rows = right.rows_of(problem.x).to(DEVICE)
        rows = step.experts()
        step.combined, _, event = buffer.combine(
            rows, step.handle, previous_event=Buffer.capture() if overlap else None, **streams
        )
        with event:
            buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, experts)
        step.check_combine()

        for token in range(3):
            step = LowLatency(buffer, draw(10 * request + token, me.size, **SHAPES))
            way = {"async_finish": not overlap, "return_recv_hook": overlap}
            event, hook = step.dispatch("ue8m0" if token else "fp8", **way)
            hook() if overlap else event.current_stream_wait()
            step.combined, event, hook = buffer.low_latency_combine(
                x=step.experts(),
                topk_idx=step.ids,
                topk_weights=step.weights,
                handle=step.handle,
                **way,
            )
            hook() if overlap else event.current_stream_wait()
            step.check_dispatch()
            step.check_combine()
    # SGLang keeps its buffer until it exits, but these processes have more tests to run.
    buffer.destroy()


PROGRAM = """
import importlib.util, multiprocessing, farput.ep

def worker():
    import deep_ep
    assert deep_ep.Buffer is farput.ep.Buffer and not hasattr(deep_ep, "ElasticBuffer")
    assert importlib.util.find_spec("deep_ep")

if __name__ == "__main__":
    assert "farput" not in importlib.util.find_spec("deep_ep").origin
    farput.ep.provide_deep_ep()
    process = multiprocessing.get_context("spawn").Process(target=worker)
    process.start()
    worker()
    process.join()
    raise SystemExit(process.exitcode)
"""


def test_one_call_hides_an_installed_deep_ep_from_spawned_workers_too(tmp_path: Path) -> None:
    (tmp_path / "deep_ep.py").write_text("raise ImportError('the other one')")
    (tmp_path / "engine.py").write_text(PROGRAM)
    subprocess.run([sys.executable, tmp_path / "engine.py"], check=True, timeout=PATIENCE)
