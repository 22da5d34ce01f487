"""Lines of progress for a person to read."""

import time

from lockstep._native import Progress

SHORTEST_GAP, LONGEST_GAP = 1.0, 60.0  # Seconds. Between them, a tenth of the time so far.


class Printer:
    def __init__(self) -> None:
        self.start = self.due = time.monotonic()
        self.steps: list[Progress] = []

    def __call__(self, progress: Progress) -> None:
        if progress.samples:
            self.steps.append(progress)
        now = time.monotonic()
        if self.steps and (now >= self.due or progress.finished):
            self.due = now + min(max((now - self.start) / 10, SHORTEST_GAP), LONGEST_GAP)
            self._print_steps(progress)
        if progress.evaluation:
            print(f"step {progress.step}  {progress.evaluation}", flush=True)

    def _print_steps(self, last: Progress) -> None:
        loss = sum(step.loss for step in self.steps) / len(self.steps)
        seconds = sum(step.step_ms for step in self.steps) / 1000
        rate = sum(step.samples for step in self.steps) / seconds
        place = f"{last.step}/{last.total_steps}" if last.total_steps else last.step
        print(f"step {place}  loss {loss:.4f}  lr {last.lr:.2e}  {rate:.1f} samples/s", flush=True)
        self.steps.clear()
