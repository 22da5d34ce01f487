"""Training: the C library's trainer, with its data and the module that it stands for."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_void_p
from typing import Any

from lockstep import _native
from lockstep._arrays import Array, Arrays, data_of_arrays, name_arrays, view_of, without_samples
from lockstep._batches import NO_SAMPLES, has_distributed_sampler
from lockstep._feed import Feed
from lockstep._models import Graph, Model, copy_weights, is_module, load_graph
from lockstep._native import Evaluation, Handle, Progress, bytes_of, library, text_of
from lockstep._printing import Printer
from lockstep._scoring import Samples, evaluate_graph, graph_of, predict_graph
from lockstep._settings import RUN_MODEL, Setting, make_settings, stored_settings
from lockstep._signals import noting_signals
from lockstep._sources import Data, Path, holds_batches, open_data_set
from lockstep._world import refuse_on_all, world
from lockstep.errors import InputError, Stopped

FOR_INFERENCE = 1


class Trainer:
    """Trains a module or an ONNX file. Without a model, it resumes the run in `out`.

    `data` is a path, arrays that hold all samples, or an iterable of batches. Arrays are borrowed,
    and must not change meanwhile. Without `data`, `example` is a typical batch, and step() is given
    each batch. `sharded` says that each rank has its own share of a batch, and not all of it; by
    default, that is so for a DataLoader with a DistributedSampler.

    A module is traced with `example`, or else with the data. `fetch` names the values for fetch().
    `settings` are the command's options: weight_decay=0.1 is --weight-decay 0.1.
    """

    def __init__(
        self,
        model: "Model | None" = None,
        data: Data | None = None,
        *,
        out: Path | None = None,
        eval_data: Data | None = None,
        example: object = None,
        dynamic_sequence: bool = False,
        sharded: bool | None = None,
        fetch: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        with world().together("making a trainer"):
            make_settings(settings, _native.IN_TRAIN)  # A mistake shows before the slow work.
            if model is None and out is None:
                raise InputError("a trainer needs a model, or out= with a run to resume")
            self._is_fed = example is not None if data is None else holds_batches(data)
            self._sharded = has_distributed_sampler(data) if sharded is None else sharded
            _check_feeding(self._is_fed, self._sharded, settings)
        self._module: Any = model if is_module(model) else None
        self._out = out
        self._wants_stop = False
        stored = stored_settings(out) if out and (model is None or settings.get("resume")) else {}
        self._feed = self._open_feed(data, settings, stored) if self._is_fed else None
        first = self._feed.first if self._feed else example if data is None else data

        # A module's first weights are often random, so it is not held against those of the run.
        is_own_graph = model is None or (self._module is not None and bool(stored))
        if is_own_graph:  # Where there is no sound run, loading the folder says why.
            graph = load_graph(os.path.join(out, RUN_MODEL) if out and stored else out)
        else:
            graph = graph_of(model, first, example, dynamic_sequence, settings)
        self._inputs = graph.inputs()
        scored = None if eval_data is None else Samples(eval_data).whole(self._inputs)
        self._handle = self._create(None if is_own_graph else graph, first, scored, fetch, settings)
        if is_own_graph:
            self.write_back()  # A module that does not suit the run shows now.

    def _open_feed(
        self, data: Any, settings: dict[str, Any], stored: dict[str, Any]
    ) -> Feed | None:
        """The library counts a fed run in steps, so this turns the setting `epochs` into those."""
        if data is None:
            return None
        epochs = int(settings.pop("epochs", None) or 0)
        has_steps = bool(settings.get("steps") or stored.get("steps"))
        seed = int(settings.get("seed") or stored.get("seed", 0))
        feed = Feed(data, self._sharded, seed, epochs, has_steps)
        if feed.per_epoch and (epochs or not has_steps):
            settings["steps"] = (epochs or 1) * feed.per_epoch
        return feed

    def _create(
        self,
        graph: Graph | None,
        first: object,
        scored: Handle | None,
        fetch: Sequence[str],
        given: dict[str, Any],
    ) -> Handle:
        job = _native.Job()
        if self._is_fed:
            job.feeding = _native.OWN_SHARES if self._sharded else _native.WHOLE_BATCHES
            self._no_samples: Arrays = {}
            data: Handle | None = self._open_batch(first)
        with world().together("starting a trainer"):
            if not self._is_fed:
                data = None if first is None else open_data_set(first, self._inputs)
            settings = make_settings(given, _native.IN_TRAIN)
            handles = (graph, data, scored, settings)
            job.graph, job.data, job.eval_data, job.settings = (h and h.address for h in handles)
            job.folder = None if self._out is None else bytes_of(self._out)
            names = [bytes_of(name) for name in ([fetch] if isinstance(fetch, str) else fetch)]
            job.fetches = (c_char_p * (len(names) + 1))(*names)
        pointer = c_void_p()
        status = library().lk_trainer_create(world().pointer, job, byref(pointer))
        handle = Handle(pointer, library().lk_trainer_destroy, (data, scored, job))
        world().trainers.add(handle)
        world().check(status)
        return handle

    def _open_batch(self, batch: object) -> Handle:
        with world().together("opening a batch"):
            arrays = self._no_samples if batch is NO_SAMPLES else name_arrays(batch, self._inputs)
            self._no_samples = self._no_samples or without_samples(arrays)
            return data_of_arrays(arrays)

    @property
    def progress(self) -> Progress:
        """Where the run stands. Not collective."""
        return Progress.from_buffer_copy(library().lk_trainer_progress(self._handle.address)[0])

    def _advance(self, batch: object = None) -> bool:
        """The ranks have just met. Returns False if there are no more batches."""
        address = self._handle.address
        if not self._is_fed:
            world().check(library().lk_trainer_step(address))
            return True
        if batch is None and self._feed:
            batch = self._feed.batch_after(self.progress.step)
        if batch is None:
            return False
        data = self._open_batch(batch)
        world().check(library().lk_trainer_feed(address, data.address))
        return True

    def step(self, batch: object = None) -> Progress:
        """Takes one step, on `batch` or else on the data's next. It leaves the module alone."""
        with world().together("taking a step"):
            if batch is not None and not self._is_fed:
                raise InputError("this trainer draws its own batches: give it example=, not data")
        if not self._advance(batch):
            raise refuse_on_all("there is no batch to take a step on")
        return self.progress

    def fit(
        self, callback: Callable[[Progress], object] | None = None, *, quiet: bool = False
    ) -> Progress:
        """Takes the steps that are left, saves, and writes the weights back into the module.

        Each rank calls `callback` after each step. A signal to any rank ends the steps early, and
        is raised after saving: Ctrl-C as KeyboardInterrupt, SIGUSR1 and SIGTERM as Stopped.
        """
        talks = world().rank == 0 and not quiet
        if talks:
            layout = text_of(library().lk_trainer_describe(self._handle.address))
            print(f"training from step {self.progress.step} with {layout}", flush=True)
        listeners = [Printer()] if talks else []
        with noting_signals() as caught:
            ran_out = self._take_steps([*listeners, *([callback] if callback else [])], caught)
            if self._out and not self.progress.finished:
                self.save()
            self.write_back()
            with world().together("ending the steps") as tally:
                tally.ayes = len(caught)
        progress = self.progress
        if tally.ayes:
            saved = f"saved it in {self._out}" if self._out else "has no folder to save it in"
            if world().rank == 0:
                print(f"lockstep: stopped after step {progress.step}, and {saved}", file=sys.stderr)
            raise KeyboardInterrupt if signal.SIGINT in caught else Stopped(progress.step)
        if ran_out and progress.total_steps:
            raise refuse_on_all(
                f"the batches ran out after step {progress.step} of {progress.total_steps}"
            )
        return progress

    def _take_steps(self, listeners: list[Callable[[Progress], object]], caught: list[int]) -> bool:
        """Returns whether the batches ran out."""
        self._wants_stop = has_stepped = False
        while True:
            with world().together("training") as tally:
                progress = self.progress
                if self._is_fed and not self._feed:
                    raise InputError("this trainer has no data: give each batch to step()")
                for listener in listeners if has_stepped else ():
                    listener(progress)
                tally.ayes = self._wants_stop or bool(caught)
            if tally.ayes or progress.finished:
                return False
            has_stepped = self._advance()
            if not has_stepped:
                return True

    def stop(self) -> None:
        """Makes fit() save and return on all ranks, after this step. Not collective."""
        self._wants_stop = True

    def fetch(self, name: str) -> Array:
        """A copy of what the last step computed for a name in `fetch`. Not collective."""
        view = _native.ArrayView()
        _native.check(library().lk_trainer_fetch(self._handle.address, bytes_of(name), view))
        return view_of(view).copy()

    def _met(self, purpose: str) -> int:
        with world().together(purpose):
            return self._handle.address

    def save(self) -> None:
        """Returns when the last step's checkpoint is whole."""
        world().check(library().lk_trainer_save(self._met("saving")))

    def _graph(self) -> Graph:
        address = self._met("reading the weights")
        return Graph(lambda out: library().lk_trainer_graph(address, out))

    def weights(self) -> dict[str, Array]:
        """Copies of the parameters and buffers, in float32."""
        graph = self._graph()
        return {name: array.copy() for name, array in graph.weights().items()}

    def write_back(self) -> None:
        """Copies the parameters and buffers into the module, if the model is one."""
        if self._module is not None:
            copy_weights(self._graph(), self._module)

    def export(self, path: Path) -> None:
        """Rank 0 writes the model as ONNX, for inference."""
        graph = self._graph()
        with world().together("exporting"):
            if world().rank == 0:
                _native.check(library().lk_graph_save(graph.address, FOR_INFERENCE, bytes_of(path)))

    def evaluate(self, data: Data, **settings: Setting) -> Evaluation:
        """lockstep.evaluate() with the current weights."""
        return evaluate_graph(self._graph(), Samples(data), settings)

    def predict(self, data: Data, **settings: Setting) -> dict[str, Array]:
        """lockstep.predict() with the current weights."""
        return predict_graph(self._graph(), Samples(data), settings)

    def close(self) -> None:
        """Frees the memory and the run folder, after a checkpoint that is being written."""
        self._handle.close()
        self._feed = None

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_feeding(is_fed: bool, sharded: bool, settings: dict[str, Any]) -> None:
    if sharded and not is_fed:
        raise InputError("sharded=True is for batches: of paths and arrays, each rank has all")
    for name in ("batch", "no_shuffle"):
        if is_fed and settings.get(name):
            raise InputError(f"the setting '{name}' does not apply to data that comes in batches")
    if settings.get("steps") and settings.get("epochs"):
        raise InputError("give steps or epochs, not both")


def train(
    model: "Model | None",
    data: Data | None,
    *,
    callback: Callable[[Progress], object] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Progress:
    """Makes a Trainer with these options, and fits it."""
    with Trainer(model, data, **options) as trainer:
        return trainer.fit(callback, quiet=quiet)


def resume(run: str | os.PathLike[str], data: Data | None = None, **options: Any) -> Progress:
    """Goes on from a run's newest checkpoint. Data that came from paths need not be given."""
    return train(None, data, out=run, **options)
