"""Where a workload's step goes on one core: per op, and for the handles that lose the most time.

Each handle counts with its fastest of several steps.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from harness import lockstep, write_workload
from workloads import workload


@dataclass
class Cost:
    op: str = ""
    operands: str = ""
    ms: float = 0
    flops: float = 0
    count: int = 1
    node: str = ""


def traced(train: Sequence[object], steps: int = 5) -> list[Cost]:
    """Runs a `train` command on one thread, and gives each handle's cost."""
    with tempfile.TemporaryDirectory() as scratch:
        trace, run = Path(scratch, "trace.json"), Path(scratch, "run")
        layout = ["--device", "cpu", "--threads", 1, "--checkpoint-every", 0]
        lockstep(*train, *layout, "--steps", steps + 1, "--trace", trace, "--out", run)
        events = json.loads(trace.read_text())["traceEvents"]
    by_step = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            by_step[event["args"]["step"]].append(event)
    costs = []
    for runs in zip(*by_step.values(), strict=True):
        facts, ms = runs[0]["args"], min(run["dur"] for run in runs) / 1e3
        flops = 2 * facts.get("multiply_adds", 0)
        operands, node = facts.get("operands", ""), facts.get("node", "")
        costs.append(Cost(runs[0]["name"], operands, ms, flops, node=node))
    return costs


def merged(costs: list[Cost], by_operands: bool) -> list[Cost]:
    groups: dict[tuple[str, str], Cost] = {}
    for cost in costs:
        key = cost.op, cost.operands if by_operands else ""
        group = groups.setdefault(key, Cost(*key, count=0))
        group.ms += cost.ms
        group.flops += cost.flops
        group.count += 1
    return sorted(groups.values(), key=lambda group: -group.ms)


def show(costs: list[Cost], total: float) -> None:
    print("      ms  share  GFLOP/s  count")
    for cost in costs:
        rate = f"{cost.flops / cost.ms / 1e6:.0f}" if cost.flops else ""
        figures = f"{cost.ms:8.2f} {cost.ms / total:6.1%} {rate:>8} {cost.count:6}"
        print(figures, "", cost.op, cost.operands)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    args = parser.parse_args()
    for name in args.workloads:
        torch.manual_seed(0)
        work = workload(name)
        with tempfile.TemporaryDirectory() as scratch:
            train = write_workload(Path(scratch), work)
            costs = traced([*train, "--batch", work.rank_batch, "--precision", args.precision])
        total = sum(cost.ms for cost in costs)
        print(f"{name}: {total:.1f} ms for {work.rank_batch} samples")
        show([op for op in merged(costs, False) if op.ms > total / 500], total)
        shapes = merged(costs, True)
        best_rate = max(shape.flops / shape.ms for shape in shapes if shape.flops)
        show(sorted(shapes, key=lambda shape: shape.flops / best_rate - shape.ms)[:12], total)


if __name__ == "__main__":
    main()
