"""Tokens a second for the paper's offline encoder, written the usual way.

    python stock_encoder.py [--peer causal|sdpa|flex] [--device cuda] [--dtype float32] [--backward] LENGTH...

`causal`, the fastest on a CPU, is PyTorch's fused CPU attention, which skips the keys in the future. `sdpa` is its
fused attention under a dense ALiBi mask. Both run on batches of similar length. `flex`, the fastest on a GPU, packs
users end to end under a compiled FlexAttention. All are in bf16 where the hardware has it, since emulated bf16 is
slower than fp32.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, HEADS, LAYERS, MAX_TOKENS = 1024, 16, 10, 8192
MAX_PADDING = 1.1
CPU_BATCH, GPU_BATCH = 2048, 65536
SLOPES = [2 ** (-8 * (head + 1) / HEADS) for head in range(HEADS)]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = attend(q, k, v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def sdpa(device: str, dtype: torch.dtype, longest: int) -> Callable[[Tensor], Tensor]:
    blocks = nn.ModuleList(Block() for _ in range(LAYERS)).to(device, dtype)
    index = torch.arange(longest, device=device)
    distance = (index[:, None] - index).float()
    distance[distance < 0] = torch.inf
    mask = torch.stack([(-slope * distance).to(dtype) for slope in SLOPES])

    def encode(x: Tensor) -> Tensor:
        cut = mask[None, :, : x.shape[1], : x.shape[1]].contiguous()
        for block in blocks:
            x = block(x, partial(F.scaled_dot_product_attention, attn_mask=cut))
        return x[:, -1]

    return encode


def causal(device: str, dtype: torch.dtype, longest: int) -> Callable[[Tensor], Tensor]:
    blocks = nn.ModuleList(Block() for _ in range(LAYERS)).to(device, dtype)
    # ALiBi's bias is slope * (key - query), and softmax cancels the query's term. Only this private call takes both a
    # bias and `is_causal`.
    fused = partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, is_causal=True)
    key_bias = torch.outer(torch.tensor(SLOPES), torch.arange(longest))

    def encode(x: Tensor) -> Tensor:
        bias = key_bias[None, :, None, : x.shape[1]].contiguous()
        for block in blocks:
            x = block(x, lambda *qkv: fused(*qkv, attn_mask=bias)[0])
        return x[:, -1]

    return encode


def batches(lengths: list[int], budget: int) -> list[tuple[int, int]]:
    """(users, padded length) for each batch, longest first."""
    shapes: list[tuple[int, int]] = []
    for length in sorted(lengths, reverse=True):
        users, padded = shapes[-1] if shapes else (budget, budget)
        if (users + 1) * padded <= budget and padded <= length * MAX_PADDING:
            shapes[-1] = (users + 1, padded)
        else:
            shapes.append((1, length))
    return shapes


def flex(device: str, dtype: torch.dtype, lengths: list[int], budget: int) -> list[Callable[[], Tensor]]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = [torch.compile(Block().to(device, dtype)) for _ in range(LAYERS)]
    slopes = torch.tensor(SLOPES, device=device)
    packs: list[list[int]] = [[]]
    for length in sorted(lengths, reverse=True):
        room = next((pack for pack in packs if sum(pack) + length <= budget), None)
        packs.append([length]) if room is None else room.append(length)
    user, make_mask = torch.zeros(budget, dtype=torch.int64, device=device), torch.compile(create_block_mask)

    def run(pack: list[int]) -> Tensor:
        ends = torch.tensor(pack, device=device).cumsum(0)
        user.copy_(torch.bucketize(torch.arange(budget, device=device), ends, right=True))
        mask = make_mask(lambda b, h, q, k: (user[q] == user[k]) & (k <= q), None, None, budget, budget, device)
        attend = partial(flex_attention, score_mod=lambda s, b, h, q, k: s - slopes[h] * (q - k), block_mask=mask)
        x = torch.randn(1, budget, WIDTH, device=device, dtype=dtype)
        for block in blocks:
            x = block(x, attend)
        return x[0, ends - 1]

    return [partial(run, pack) for pack in packs]


def report(lengths: list[int], seconds: float) -> None:
    print(json.dumps({"tokens": sum(lengths), "seconds": seconds, "tokens_per_second": sum(lengths) / seconds}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="+", help="tokens in each user's history")
    parser.add_argument("--peer", choices=["causal", "sdpa", "flex"], default="causal")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"])
    parser.add_argument("--backward", action="store_true", help="time the backward pass too")
    args = parser.parse_args()

    has_bf16 = args.device != "cpu" or torch.cpu._is_avx512_bf16_supported()
    dtype = getattr(torch, args.dtype or ("bfloat16" if has_bf16 else "float32"))
    lengths = [min(length, MAX_TOKENS) for length in args.lengths]
    budget = CPU_BATCH if args.device == "cpu" else GPU_BATCH
    with torch.inference_mode(not args.backward):
        if args.peer == "flex":
            work = flex(args.device, dtype, lengths, max(budget, *lengths))
            warm_up = work[0]
        else:
            encode = {"causal": causal, "sdpa": sdpa}[args.peer](args.device, dtype, max(lengths))

            def run(users: int, length: int) -> Tensor:
                return encode(torch.randn(users, length, WIDTH, device=args.device, dtype=dtype))

            work = [partial(run, *shape) for shape in batches(lengths, budget)]
            warm_up = partial(run, 1, min(*lengths, 256) if args.device == "cpu" else min(lengths))

        def finish(batch: Callable[[], Tensor]) -> None:
            vectors = batch()
            if args.backward:
                vectors.sum().backward()
            vectors.cpu()

        finish(work[0] if args.backward else warm_up)
        start = time.perf_counter()
        for batch in work:
            finish(batch)
        report(lengths, time.perf_counter() - start)


if __name__ == "__main__":
    main()
