"""transformer.py prefill|decode SECONDS: one phase of serving a small transformer, with figures each second.

The weights are random, and the same in both pods. A real service would also hand prefill's cache to decode.
"""

import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as functional

LAYERS, WIDTH, HEADS, VOCABULARY = 12, 768, 12, 32000
PROMPTS, PROMPT_LENGTH, DECODE_CONTEXT = 8, 2048, 256
# The latency class helps only work that leaves gaps, as a service below its full load does.
TOKENS_A_SECOND = 200


class Transformer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
        self.layers = [[self.random(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.embedding = self.random(VOCABULARY, WIDTH)

    @staticmethod
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=torch.float16) * 0.02

    def new_cache(self, prompts: int, length: int) -> torch.Tensor:
        return self.embedding.new_zeros(LAYERS, 2, prompts, HEADS, length, WIDTH // HEADS)

    def next_logits(self, tokens: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        """Puts the tokens at the end of the cache: either a whole prompt, or one more token."""
        state, (prompts, length) = self.embedding[tokens], tokens.shape
        for (attend, project, widen, narrow), remembered in zip(self.layers, cache, strict=True):
            heads = functional.layer_norm(state, [WIDTH]) @ attend
            heads = heads.view(prompts, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            remembered[..., -length:, :] = heads[1:]
            attended = functional.scaled_dot_product_attention(heads[0], *remembered, is_causal=length > 1)
            state = state + attended.transpose(1, 2).reshape(state.shape) @ project
            state = state + functional.gelu(functional.layer_norm(state, [WIDTH]) @ widen) @ narrow
        return state[:, -1] @ self.embedding.T


def one_second_of(step: Callable[[], object], period: float = 0) -> list[float]:
    """The time of each step, shortest first. At most one step starts in each period."""
    times: list[float] = []
    end = time.perf_counter() + 1
    while (start := time.perf_counter()) < end:
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        time.sleep(max(0, period - times[-1]))
    return sorted(times)


def prefill(model: Transformer, seconds: int) -> None:
    prompts = torch.randint(VOCABULARY, (PROMPTS, PROMPT_LENGTH), device="cuda")
    cache = model.new_cache(PROMPTS, PROMPT_LENGTH)
    for _ in range(seconds):
        times = one_second_of(lambda: model.next_logits(prompts, cache))
        print(f"tokens_a_second={len(times) * prompts.numel() / sum(times):.0f}")


def decode(model: Transformer, seconds: int) -> None:
    prompt = torch.randint(VOCABULARY, (1, DECODE_CONTEXT), device="cuda")
    cache = model.new_cache(1, DECODE_CONTEXT)
    reference = model.next_logits(prompt, cache)

    # A graph launches all of a token's small kernels in one call. This one repeats the prompt's last step.
    model.next_logits(prompt[:, -1:], cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model.next_logits(prompt[:, -1:], cache)
    for _ in range(seconds):
        logits.zero_()
        times = one_second_of(graph.replay, 1 / TOKENS_A_SECOND)
        median, p99 = (times[len(times) * percent // 100] * 1e3 for percent in (50, 99))
        print(f"median_ms={median:.2f} p99_ms={p99:.2f} right={torch.allclose(logits, reference, atol=0.05)}")


if __name__ == "__main__":
    {"prefill": prefill, "decode": decode}[sys.argv[1]](Transformer(), int(sys.argv[2]))
