"""What the benchmarks share: timing in turns, memory in a fresh process, and the printed table."""

import ctypes
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch


def print_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    vectors = torch.backends.cpu.get_cpu_capability()
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    print(
        f"{cpu}, {vectors}, {torch.get_num_threads()} threads{gpu}, torch {torch.__version__}",
        flush=True,
    )


def in_turns(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, tuple[float, Any]]:
    """Each one's median seconds and last answer. Taking turns spreads the machine's drift over all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    answers = {}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.2)  # the last one's idle threads spin for a while, and would slow this one
            started = time.perf_counter()
            answers[name] = run()
            seconds[name].append(time.perf_counter() - started)
    return {name: (statistics.median(seconds[name]), answers[name]) for name in contenders}


def print_table(title: str, results: dict[str, tuple[float, Any]], answer: str) -> None:
    """Times, each over the first row's. A floor, which is the work's bare products or LAPACK calls, has no answer."""
    print(f"\n{title}\n  {'':34}{'seconds':>9}{'ratio':>8}  {answer}")
    first = next(iter(results.values()))[0]
    for name, (seconds, value) in results.items():
        shown = f"ours takes {first / seconds:.2f} times this" if name.startswith("floor") else f"{value:.8g}"
        print(f"  {name:34}{seconds:9.3f}{seconds / first:8.2f}  {shown}", flush=True)


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def memory_mb(field: str = "VmHWM") -> float:
    """This process's peak resident memory on Linux, or with "VmRSS" its present one."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def reset_peak_memory() -> None:
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # freed memory that the process kept would hide new use
    Path("/proc/self/clear_refs").write_text("5")
