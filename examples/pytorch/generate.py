"""Generates text with DistilGPT2, whose layers are split over the ranks by tensor parallelism.

    pip install huggingface_hub safetensors tokenizers
    torchrun --standalone --nproc-per-node 2 examples/pytorch/generate.py [--device cuda]

It checks that the tokens are those of one process alone. With --random it needs no download.
"""

import argparse
import os

import farput.torch  # noqa: F401 (it registers the backend)
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

MODEL = "distilbert/distilgpt2"
LAYERS, WIDTH, HEAD_WIDTH, VOCABULARY, POSITIONS = 6, 768, 64, 50257, 1024


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        # A rank has only its own heads, so their number follows from the width that it sees.
        normed = self.ln_1(x)
        heads = [
            project(normed).unflatten(1, (-1, HEAD_WIDTH)).transpose(0, 1)
            for project in (self.query, self.key, self.value)
        ]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(0, 1).flatten(1))
        return x + self.down(nn.functional.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.h = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.ln_f = nn.LayerNorm(WIDTH)

    def load(self, saved: dict[str, Tensor]) -> None:
        """Takes a checkpoint, whose matrices are transposed and whose projections are joined."""
        weights = {name.removeprefix("transformer."): tensor for name, tensor in saved.items()}
        parts = {
            "attn.c_attn": ["query", "key", "value"],
            "attn.c_proj": ["mix"],
            "mlp.c_fc": ["up"],
            "mlp.c_proj": ["down"],
        }
        for layer in range(LAYERS):
            for joined, names in parts.items():
                for kind in ("weight", "bias"):
                    pieces = weights[f"h.{layer}.{joined}.{kind}"].t().chunk(len(names))
                    for name, piece in zip(names, pieces, strict=True):
                        weights[f"h.{layer}.{name}.{kind}"] = piece.contiguous()
        self.load_state_dict({name: weights[name] for name in self.state_dict()}, assign=True)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens = list(prompt)
        for _ in range(count):
            x = self.wte.weight[tokens] + self.wpe.weight[: len(tokens)]
            tokens.append(int((self.wte.weight @ self.ln_f(self.h(x)[-1])).argmax()))
        return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="farput")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--prompt", default="The fastest way to move data between computers is")
    parser.add_argument("--random", action="store_true", help="use random weights")
    parser.add_argument("--tokens", type=int, default=8)
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(options.backend)

    if options.random:
        torch.manual_seed(0)
        with torch.device(options.device):
            model, prompt, decode = Gpt2(), list(options.prompt.encode()), str
        # With embeddings of the usual size, the last token would only be repeated.
        model.wte.weight.data /= 100
    else:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        from tokenizers import Tokenizer

        with torch.device("meta"):
            model = Gpt2()
        model.load(load_file(hf_hub_download(MODEL, "model.safetensors"), options.device))
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        prompt, decode = tokenizer.encode(options.prompt).ids, tokenizer.decode

    with torch.no_grad():
        alone = model.generate(prompt, options.tokens)
        mesh = init_device_mesh(options.device, (dist.get_world_size(),))
        plan = {f"h.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "up")}
        plan |= {f"h.*.{name}": RowwiseParallel() for name in ("mix", "down")}
        together = parallelize_module(model, mesh, plan).generate(prompt, options.tokens)

    if together != alone:
        raise SystemExit(f"the ranks generated {together}, but one process {alone}")
    if dist.get_rank() == 0:
        print(decode(together).strip())
        print(f"{mesh.size()} ranks generated the same tokens as one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
