"""What the tests share. They run against the installed wheel: use `make test-python`."""

import os
import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parents[2]
SECONDS_TO_END = 600
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
SGD: dict[str, Any] = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9}


def small_net(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    layers = [nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3)]
    return nn.Sequential(*layers)


def samples(count: int = 40) -> tuple[Tensor, Tensor]:
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    return x, x[:, :3].argmax(1)


def in_batches(x: Tensor, label: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    return list(zip(x.split(size), label.split(size), strict=True))


def train_in_pytorch(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> nn.Module:
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"], SGD["momentum"])
    for x, label in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x).flatten(0, -2), label.flatten()).backward()
        optimizer.step()
    return model


def assert_same_weights(got: Any, want: Any, tolerance: float = 2e-5) -> None:
    """Each is a module or a dict of arrays."""
    got, want = (x.state_dict() if isinstance(x, nn.Module) else x for x in (got, want))
    names = [name for name in want if not name.endswith("num_batches_tracked")]
    assert names
    for name in names:
        np.testing.assert_allclose(got[name], want[name], 0, tolerance, False, name)


@contextmanager
def started(command: str, folder: Path, **variables: str) -> Iterator["subprocess.Popen[str]"]:
    """A shell command in a process group of its own, which does not outlive the block."""
    with subprocess.Popen(
        ["sh", "-ec", command],
        cwd=folder,
        env={**ENVIRONMENT, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def shell(
    command: str, folder: Path, status: int = 0, seconds: int = SECONDS_TO_END, **variables: str
) -> str:
    with started(command, folder, **variables) as process:
        output, _ = process.communicate(timeout=seconds)
    assert process.returncode == status, output
    return output


def write_script(folder: Path, body: str) -> None:
    """script.py, with the samples of the fixture `case` as x and y."""
    start = 'import lockstep, numpy as np\nx, y = np.load("data.npz").values()\n'
    (folder / "script.py").write_text(start + textwrap.dedent(body))


def on_ranks(count: int, folder: Path, body: str, status: int = 0) -> str:
    write_script(folder, body)
    return shell(f"lockstep-mpirun -np {count} python script.py", folder, status)
