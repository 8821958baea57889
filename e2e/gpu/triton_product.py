"""A matrix product as a Triton kernel, which must be in a file of its own to be compiled."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def product(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, size: tl.constexpr, tile: tl.constexpr
) -> None:
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, size, tile):
        inner = start + tl.arange(0, tile)
        total += tl.dot(
            tl.load(left + rows[:, None] * size + inner[None, :]),
            tl.load(right + inner[:, None] * size + columns[None, :]),
        )
    tl.store(out + rows[:, None] * size + columns[None, :], total)
