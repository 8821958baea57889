"""Times a transformer's decode loop in eager PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as functional

from timing import microseconds, serve

LAYERS, WIDTH, HEADS, CONTEXT, VOCABULARY = 12, 768, 12, 256, 32000


def decoder() -> Callable[[], None]:
    """One greedy step of a GPT-2-sized transformer with random weights and a key-value cache."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16) * 0.02

    shapes = [
        (WIDTH, 3 * WIDTH),
        (WIDTH, WIDTH),
        (WIDTH, 4 * WIDTH),
        (4 * WIDTH, WIDTH),
        (2, HEADS, CONTEXT, WIDTH // HEADS),
    ]
    layers, embedding = (
        [[random(*shape) for shape in shapes] for _ in range(LAYERS)],
        random(VOCABULARY, WIDTH),
    )
    token = 0

    def step() -> None:
        nonlocal token
        state = embedding[token : token + 1]
        for attend, project, widen, narrow, cache in layers:
            heads = (functional.layer_norm(state, [WIDTH]) @ attend).view(3, HEADS, 1, -1)
            cache[:, :, -1:] = heads[1:]
            state = (
                state
                + functional.scaled_dot_product_attention(heads[:1], cache[:1], cache[1:]).reshape(1, -1)
                @ project
            )
            state = state + functional.gelu(functional.layer_norm(state, [WIDTH]) @ widen) @ narrow
        token = int((state @ embedding.T).argmax())

    return step


def main() -> None:
    decode = decoder()
    decode()
    serve(lambda _: f"token={microseconds(decode, 3)}")


if __name__ == "__main__":
    main()
