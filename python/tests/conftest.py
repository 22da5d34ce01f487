from pathlib import Path

import numpy as np
import pytest

from lockstep.export import export_module
from support import samples, small_net


@pytest.fixture(autouse=True)
def work_in_own_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def case(tmp_path: Path) -> Path:
    """A folder with net.onnx and data.npz, for scripts that do without PyTorch."""
    x, label = samples()
    export_module(small_net(), {"x": x}, tmp_path / "net.onnx")
    np.savez(tmp_path / "data.npz", x=x, label=label)
    return tmp_path
