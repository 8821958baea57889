"""For each container id on standard input, prints that container's use by NVML.

Between the lines `track` and `stop` it also samples without pause, to find each container's peak.
"""

import select
import sys
from collections import Counter
from pathlib import Path

import pynvml


def container_of(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/cgroup").read_text().strip().rsplit("/", 1)[-1]
    except OSError:
        return ""


def sample() -> Counter[str]:
    used: Counter[str] = Counter()
    for index in range(pynvml.nvmlDeviceGetCount()):
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
        # A process that both computes and draws is in both lists, with its whole use in each.
        lists = [pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses]
        for process in {process.pid: process for listed in lists for process in listed(gpu)}.values():
            used[container_of(process.pid)] += (process.usedGpuMemory or 0) >> 20
    return used


def main() -> None:
    pynvml.nvmlInit()
    peaks: Counter[str] = Counter()
    period = None
    while True:
        asked, _, _ = select.select([sys.stdin], [], [], period)
        now = sample()
        peaks |= now
        if not asked:
            continue
        match sys.stdin.readline().strip():
            case "":
                return
            case "track" | "stop" as command:
                period = 0.005 if command == "track" else None
                print("ok", flush=True)
            case container:
                gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
                card = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used >> 20
                peak = peaks.pop(container, 0)
                print(f"now_mib={now[container]} peak_mib={peak} card_mib={card}", flush=True)


if __name__ == "__main__":
    main()
