"""Runs the node cases of the installed `onnx` package through `lockstep predict --whole`.

A case counts if all its inputs and outputs are plain numeric or bool tensors. It must pass at its
own tolerances, or be refused by a message that names an op of the case, or its opset.
"""

import argparse
import collections
import concurrent.futures
import fnmatch
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

Arrays = dict[str, npt.NDArray[Any]]

LEAST_PASSES = 1100
EXIT_BAD_INPUT = 2
PLAIN_TYPES = {
    onnx.TensorProto.DataType.Value(name)
    for name in ("FLOAT", "DOUBLE", "FLOAT16", "BOOL")
    + tuple(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
}
# Their expected values are draws from NumPy's random stream.
SET_ASIDE = (
    "test_bernoulli*",
    "test_training_dropout",
    "test_training_dropout_default",
    "test_training_dropout_default_mask",
    "test_training_dropout_mask",
)
VERDICTS = ("passed", "refused", "set aside", "wrong", "crashed")


def is_plain(model: onnx.ModelProto) -> bool:
    ports = [*model.graph.input, *model.graph.output]
    return all(port.type.tensor_type.elem_type in PLAIN_TYPES for port in ports)


def read_arrays(folder: Path, kind: str, ports: Any) -> Arrays:
    return {
        port.name: numpy_helper.to_array(onnx.load_tensor(str(folder / f"{kind}_{place}.pb")))
        for place, port in enumerate(ports)
    }


def differences(got: Arrays, want: Arrays, rtol: float, atol: float) -> Iterator[str]:
    for name, expected in want.items():
        actual = got.get(name)
        if actual is None:
            yield f"{name} is missing"
        elif (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            yield f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        else:
            if expected.dtype.kind == "f":
                agrees = np.isclose(actual, expected, rtol, atol, equal_nan=True)
            else:
                agrees = actual == expected
            if not np.all(agrees):
                yield f"{name} has {actual[~agrees][:4]} for {expected[~agrees][:4]}"


def names_the_cause(message: str, model: onnx.ModelProto) -> bool:
    causes = [node.op_type for node in model.graph.node]
    causes += [port.name for port in model.graph.input if f"'{port.name}'" in message]
    return "opset" in message or any(cause in message for cause in causes)


def run_case(case: Any, options: argparse.Namespace) -> tuple[str, str] | None:
    """The verdict and its reason, or None for a case that does not count."""
    folder = Path(case.model_dir)
    model = onnx.load(str(folder / "model.onnx"))
    if not is_plain(model):
        return None
    if any(fnmatch.fnmatch(case.name, pattern) for pattern in SET_ASIDE):
        return "set aside", ""
    for data_set in sorted(folder.glob("test_data_set_*")):
        with tempfile.TemporaryDirectory() as scratch:
            inputs, outputs = Path(scratch, "in.npz"), Path(scratch, "out.npz")
            arrays: dict[str, Any] = read_arrays(data_set, "input", model.graph.input)
            np.savez(inputs, **arrays)
            command = [options.lockstep, "predict", "model.onnx", "--whole", "--threads", "1"]
            command += ["--device", options.device, "--data", inputs, "-o", outputs]
            try:
                run = subprocess.run(
                    command, cwd=folder, capture_output=True, text=True, timeout=300
                )
            except subprocess.TimeoutExpired:
                return "crashed", "it did not end"
            message = run.stderr.strip()
            if run.returncode == EXIT_BAD_INPUT and names_the_cause(message, model):
                return "refused", message
            if run.returncode != 0:
                return "crashed", f"exit status {run.returncode}: {message}"
            want = read_arrays(data_set, "output", model.graph.output)
            with np.load(outputs) as got:
                faults = "; ".join(differences(dict(got), want, case.rtol, case.atol))
            if faults:
                return "wrong", faults
    return "passed", ""


def parse_options() -> argparse.Namespace:
    built = Path(__file__).resolve().parents[2] / "build/bin/lockstep"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose name has one of these")
    parser.add_argument("--lockstep", type=os.path.abspath, default=built, help="the command")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--refusals", action="store_true", help="print each refusal too")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    # UCX, which MPI links to, would spend most of each run on setting up its memory hooks.
    os.environ.setdefault("UCX_MEM_EVENTS", "no")
    cases = [
        case
        for case in sorted(load_model_tests(kind="node"), key=lambda case: case.name)
        if not options.names or any(part in case.name for part in options.names)
    ]
    shown = {"wrong", "crashed"} | ({"refused"} if options.refusals else set())
    counts: collections.Counter[str] = collections.Counter()
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda case: run_case(case, options), cases)
        for case, result in zip(cases, results, strict=True):
            if result is None:
                continue
            verdict, reason = result
            counts[verdict] += 1
            if verdict in shown:
                print(f"{verdict}: {case.name}: {reason}", flush=True)
    totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"onnx {onnx.__version__}, {counts.total()} cases: {totals}")
    least = 1 if options.names else LEAST_PASSES
    if counts["passed"] < least:
        print(f"at least {least} must pass")
    return int(counts["wrong"] + counts["crashed"] > 0 or counts["passed"] < least)


if __name__ == "__main__":
    sys.exit(main())
