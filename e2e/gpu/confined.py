"""confined.py WORKLOAD: runs unmodified library code, and prints the SMs that it is told of and uses."""

import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

from census import Census

# The SM count that the program is told, the SMs that it ran on, and whether its results were right.
Outcome = tuple[int, list[int], bool]


def whole_numbers(size: int, seed: int) -> "numpy.ndarray":
    """Small enough that products are exact on any device."""
    return numpy.random.default_rng(seed).integers(-2, 3, (size, size)).astype("float32")


def torch_operations() -> Outcome:
    import torch
    import torch.nn.functional as functional

    def operations(device: str) -> list[torch.Tensor]:
        matrix = torch.from_numpy(whole_numbers(512, 1)).to(device).requires_grad_()
        (matrix @ matrix).sum().backward()
        image, heads = matrix.detach().view(4, 16, 64, 64), matrix.detach().view(1, 8, 512, 64) / 4
        attention = functional.scaled_dot_product_attention(
            *[heads.half() if device == "cuda" else heads] * 3
        )
        convolved = functional.conv2d(image, image[:, :, :3, :3])
        return [matrix @ matrix, matrix.grad, convolved, attention.float(), image.flatten().sort().values]

    pairs = zip(operations("cuda"), operations("cpu"), strict=True)
    right = all(torch.allclose(ours.cpu(), reference, atol=0.01) for ours, reference in pairs)
    census = Census()
    census.launch(torch.cuda.current_stream().cuda_stream)
    return torch.cuda.get_device_properties(0).multi_processor_count, census.sms(), right


def torch_threads() -> Outcome:
    import torch

    torch.zeros(1, device="cuda")
    census = Census()

    def work(seed: int) -> bool:
        matrix = torch.from_numpy(whole_numbers(256, seed))
        reference, right = matrix @ matrix, True
        with torch.cuda.stream(torch.cuda.Stream() if seed % 2 else None):
            on_gpu = matrix.cuda()
            for _ in range(20):
                products = [on_gpu @ on_gpu for _ in range(50)]
                census.launch(torch.cuda.current_stream().cuda_stream)
                right &= torch.equal(torch.stack(products).cpu(), reference.expand(50, -1, -1))
        return right

    with ThreadPoolExecutor(8) as threads:
        right = all(threads.map(work, range(8)))
    return torch.cuda.get_device_properties(0).multi_processor_count, census.sms(), right


def torch_graph() -> Outcome:
    import torch

    matrix = torch.from_numpy(whole_numbers(512, 2))
    on_gpu = matrix.cuda()
    product = on_gpu @ on_gpu
    census, graph = Census(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product = on_gpu @ on_gpu
        census.launch(torch.cuda.current_stream().cuda_stream)
    graph.replay()
    right = torch.equal(product.cpu(), matrix @ matrix)
    return torch.cuda.get_device_properties(0).multi_processor_count, census.sms(), right


def jax_product() -> Outcome:
    """JAX launches on threads of its own, so the census is taken in a callback on one of them."""
    import jax

    matrix, sms = whole_numbers(512, 3), []

    def take_census() -> None:
        census = Census()
        census.launch()
        sms.extend(census.sms())

    def square(values: "jax.Array") -> "jax.Array":
        jax.debug.callback(take_census)
        return values @ values

    right = bool((numpy.asarray(jax.jit(square)(matrix)) == matrix @ matrix).all())
    jax.effects_barrier()
    return jax.devices()[0].core_count, sms, right


def compiled(case: str) -> Callable[[], Outcome]:
    """A case of confined.cu, which links the CUDA runtime statically and libcuda directly."""

    def run() -> Outcome:
        program = Path("/tmp/confined")
        if not program.exists():
            source = Path(__file__).with_suffix(".cu")
            subprocess.run(["nvcc", "-arch=native", "-o", program, source, "-lcuda"], check=True)
        count, right, *sms = map(int, subprocess.check_output([program, case]).split())
        return count, sms, bool(right)

    return run


WORKLOADS = {
    "torch": torch_operations,
    "torch-threads": torch_threads,
    "torch-graph": torch_graph,
    "jax": jax_product,
} | {
    case: compiled(case)
    for case in ["runtime", "cooperative", "built-graph", "reset", "primary", "own-context", "own-green"]
}

if __name__ == "__main__":
    count, sms, right = WORKLOADS[sys.argv[1]]()
    print(f"count={count} used={len(sms)} {right=}")
