"""Several ranks under the wheel's own mpirun, and signals."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

import lockstep
from support import (
    SECONDS_TO_END,
    SGD,
    assert_same_weights,
    in_batches,
    on_ranks,
    samples,
    shell,
    small_net,
    started,
    train_in_pytorch,
    write_script,
)

X, Y = samples()


def test_the_command_trains_and_resumes(case: Path) -> None:
    train = (
        "lockstep-mpirun -np 2 lockstep train net.onnx --data data.npz --batch 8 --steps 6 --out"
    )
    assert "2 x 1 replica" in shell(f"{train} whole", case)
    shell(f"{train} parts --stop-after 2; lockstep-mpirun -np 2 lockstep resume parts", case)
    whole, parts = (case.glob(f"{run}/*/step-*6/model.safetensors") for run in ("whole", "parts"))
    assert next(whole).read_bytes() == next(parts).read_bytes()
    assert "--bach" in shell("lockstep train net.onnx --bach 3", case, status=2)


def test_the_wheel_loads_nothing_but_its_own_and_the_systems_libraries(case: Path) -> None:
    script = """
        def mapped():
            return {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
        before = mapped()
        if lockstep.rank() == 0:
            open("added", "w").write("\\n".join(mapped() - before))
    """
    on_ranks(2, case, script)
    added = (case / "added").read_text().split()
    native = str(Path(lockstep.__file__).resolve().parent / "native")
    assert f"{native}/lib/libmpi.so.40" in added
    assert [path for path in added if not path.startswith((native, "/usr/lib", "/lib"))] == []


def test_uneven_shares_give_the_global_batchs_result(case: Path) -> None:
    script = f"""
        cuts = [[(0, 10), (16, 17), (32, 40)], [(10, 13), (17, 32)], [(13, 16)]][lockstep.rank()]
        shares = [(x[a:b], y[a:b]) for a, b in cuts]
        with lockstep.Trainer("net.onnx", shares, sharded=True, epochs=2, **{SGD}) as trainer:
            trainer.fit()
            np.savez(f"rank{{lockstep.rank()}}", **trainer.weights(), **trainer.predict(x))
    """
    on_ranks(3, case, script)
    want = train_in_pytorch(small_net(), in_batches(X, Y, 16) * 2)
    for rank in range(3):
        got = np.load(f"rank{rank}.npz")
        assert_same_weights(got, want)
        np.testing.assert_allclose(got["output"], want.eval()(X).detach(), atol=1e-4)


def test_ranks_with_other_seeds_train_rank_0s_module_on_one_order(case: Path) -> None:
    script = f"""
        import sys, torch
        sys.path.append("{Path(__file__).parent}")
        from support import small_net
        model = small_net(seed=lockstep.rank())
        data = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
        loader = torch.utils.data.DataLoader(data, 16, shuffle=True, num_workers=1)
        lockstep.train(model, loader, epochs=2, **{SGD})
        np.savez(f"rank{{lockstep.rank()}}of{{lockstep.size()}}", **model.state_dict())
    """
    on_ranks(2, case, script)
    exec((case / "script.py").read_text(), {})
    for rank in range(2):
        assert_same_weights(np.load(f"rank{rank}of2.npz"), np.load("rank0of1.npz"))


def test_one_ranks_fault_is_raised_on_all_and_they_go_on(case: Path) -> None:
    script = """
        import pytest
        rank = lockstep.rank()

        def fail(progress=None):
            if rank == 1:
                raise KeyError("broken")

        def batches():
            yield x, y
            fail()
            yield x, y

        def fails():
            if rank == 1:
                return pytest.raises(KeyError)
            return pytest.raises(lockstep.PeerError, match="rank 1 raised KeyError..broken")

        with fails():
            lockstep.train("net.onnx", batches())
        with fails():
            lockstep.train("net.onnx", (x, y), callback=fail)
        with lockstep.Trainer("net.onnx", (x, y)) as trainer, fails():
            trainer.fit(lambda progress: (fail(), trainer.weights()))
        with lockstep.Trainer("net.onnx", (x, y)) as trainer:
            with pytest.raises(lockstep.InputError, match="all make the same calls"):
                trainer.step() if rank else trainer.weights()
        with pytest.raises(lockstep.InputError, match="rank 1 differs"):
            lockstep.train("net.onnx", [(x[rank::2], y[rank::2])])
        with pytest.raises(lockstep.InputError, match="sharded=True"):
            lockstep.train("net.onnx", [(x, y)] * (1 + rank))
        assert lockstep.train("net.onnx", (x, y)).finished
    """
    on_ranks(2, case, script)


@pytest.mark.parametrize("ending", ["raise KeyError", "raise SystemExit(0)"])
def test_a_rank_that_ends_early_ends_the_job(case: Path, ending: str) -> None:
    script = f"""
        trainer = lockstep.Trainer("net.onnx", example=(x, y), timeout=3000)
        trainer.step((x, y))
        if lockstep.rank() == 1:
            {ending}
        trainer.step((x, y))
    """
    assert "PeerError: 1 of 2 ranks ended" in on_ranks(2, case, script, status=1)


def test_a_rank_that_stalls_is_named(case: Path) -> None:
    script = """
        import time
        trainer = lockstep.Trainer("net.onnx", (x, y), timeout=2)
        trainer.fit(lambda progress: time.sleep(3000 * lockstep.rank()))
    """
    assert "rank 1 on" in on_ranks(2, case, script, status=1)


ENDLESS = """
    def announce(progress):
        if progress.step == 2 and lockstep.rank() == 0:
            print("under way", flush=True)

    {}
    lockstep.train("net.onnx", data, steps=10**9, out="run", callback=announce, quiet=True)
"""
WITH_WORKERS = (
    "from torch.utils.data import DataLoader; "
    "data = DataLoader(list(zip(x, y)), 8, num_workers=1, persistent_workers=True)"
)


@pytest.mark.parametrize(
    ("launcher", "data", "number", "status"),
    [
        ("", "data = x, y", signal.SIGINT, -signal.SIGINT),
        ("", WITH_WORKERS, signal.SIGINT, -signal.SIGINT),
        ("", "data = x, y", signal.SIGTERM, 75),
        ("lockstep-mpirun -np 2", "data = [(x, y)]", signal.SIGUSR1, 75),
    ],
)
def test_a_signal_stops_after_saving(
    case: Path, launcher: str, data: str, number: int, status: int
) -> None:
    write_script(case, ENDLESS.format(data))
    with started(f"exec {launcher} python script.py", case) as process:
        assert process.stdout and "under way\n" in process.stdout
        os.killpg(process.pid, number)
        output, _ = process.communicate(timeout=SECONDS_TO_END)
    assert process.returncode == status, output
    steps = len((case / "run/metrics.jsonl").read_text().splitlines())
    assert f"stopped after step {steps}," in output
    assert (case / f"run/checkpoints/step-{steps:08}").is_dir()


SLOW_STEPS = """
    import time

    def linger(progress):
        if lockstep.rank() == 0:
            print("under way", flush=True)
        time.sleep({})

    lockstep.train("net.onnx", (x, y), steps=10**9, out="run", callback=linger, quiet=True)
"""


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_the_launcher_waits_for_a_save_that_open_mpi_would_cut_short(
    case: Path, send: Callable[[int, int], None], number: int
) -> None:
    write_script(case, SLOW_STEPS.format(2))
    with started("exec lockstep-mpirun -np 2 python script.py", case) as process:
        assert process.stdout and "under way\n" in process.stdout
        send(process.pid, number)
        output, _ = process.communicate(timeout=SECONDS_TO_END)
    assert process.returncode == 75, output
    steps = len((case / "run/metrics.jsonl").read_text().splitlines())
    assert (case / f"run/checkpoints/step-{steps:08}").is_dir()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_more_ctrl_c_or_the_launchers_death_ends_the_job(case: Path, number: int) -> None:
    """The output closes only when mpirun has ended too."""
    write_script(case, SLOW_STEPS.format(2 * SECONDS_TO_END))
    with started("exec lockstep-mpirun -np 2 python script.py", case) as process:
        assert process.stdout and "under way\n" in process.stdout
        process.send_signal(signal.SIGINT)
        time.sleep(1)  # Or the two would merge.
        process.send_signal(number)
        output, _ = process.communicate(timeout=SECONDS_TO_END / 10)
    assert process.returncode not in (0, 75), output


def test_ctrl_c_saves_a_suspended_job(case: Path) -> None:
    write_script(case, SLOW_STEPS.format(0.1))
    with started("exec lockstep-mpirun -np 2 python script.py", case) as process:
        assert process.stdout and "under way\n" in process.stdout
        os.killpg(process.pid, signal.SIGTSTP)
        time.sleep(1)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=SECONDS_TO_END / 10)
    assert process.returncode == 75, output
