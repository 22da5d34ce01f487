"""Evaluation and prediction."""

import io
import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._arrays import LABEL, Array, Arrays, data_of_arrays, widened
from lockstep._batches import Batches, has_distributed_sampler, joined
from lockstep._examples import example_of
from lockstep._models import Graph, Model, export_graph, is_module, load_graph
from lockstep._native import IN_EVAL, IN_PREDICT, Evaluation, Handle, bytes_of, library
from lockstep._settings import Setting, make_settings
from lockstep._sources import Data, holds_batches, open_data_set
from lockstep._world import refuse_on_all, world
from lockstep.errors import InputError

CHUNK_BYTES = 256 << 20  # Each chunk of an iterable is planned anew, so they are large.
IGNORED_LABEL = -100


class Samples:
    """Data to score: each rank has all of it."""

    def __init__(self, data: Any) -> None:
        with world().together("opening data"):
            is_iterable = holds_batches(data)
            if has_distributed_sampler(data):
                raise InputError(
                    "Lockstep shares out the samples to score by itself, each once: give a "
                    "DataLoader without DistributedSampler"
                )
        self.first = data  # All of the data, or its first batch.
        self._rest: Iterator[Any] | None = None
        if is_iterable:
            self._rest = Batches(data, sharded=False).epoch(0)
            self.first = next(self._rest, None)
            if self.first is None:
                raise refuse_on_all("the data has no batches")

    def chunks(self, inputs: Sequence[str], most_bytes: float) -> Iterator[tuple[Handle, Arrays]]:
        """Each with its arrays, if they come from an iterable."""
        if self._rest is None:
            with world().together("opening data"):
                data = open_data_set(self.first, inputs)
            yield data, {}
            return
        for arrays in joined(itertools.chain([self.first], self._rest), inputs, most_bytes):
            with world().together("opening data"):
                data = data_of_arrays(arrays)
            yield data, arrays

    def whole(self, inputs: Sequence[str]) -> Handle:
        (data, _), *more = self.chunks(inputs, math.inf)
        if more:
            raise refuse_on_all("eval_data's batches differ in shape: call evaluate() on them")
        return data


def _targets(score: Evaluation, arrays: Arrays) -> int:
    """What the loss is a mean over."""
    if LABEL not in arrays:
        return score.samples
    labels = widened(arrays[LABEL])
    return int(labels.size if score.accuracy is None else np.sum(labels != IGNORED_LABEL))


def _merged(scores: list[Evaluation], weights: list[int]) -> Evaluation:
    counted = [(score, weight) for score, weight in zip(scores, weights, strict=True) if weight]
    if len(scores) == 1 or not counted:
        return scores[0]
    return Evaluation(
        sum(score.samples for score in scores),
        sum(score.loss * weight for score, weight in counted) / sum(weights),
        scores[0].accuracy is not None,
        sum((score.accuracy or 0) * weight for score, weight in counted) / sum(weights),
    )


def evaluate_graph(graph: Graph, samples: Samples, given: Mapping[str, Setting]) -> Evaluation:
    with world().together("evaluating"):
        settings = make_settings(given, IN_EVAL)
    scores, weights = [], []
    for data, arrays in samples.chunks(graph.inputs(), CHUNK_BYTES):
        score = Evaluation()
        handles = (graph.address, data.address, settings.address)
        world().check(library().lk_evaluate(world().pointer, *handles, score))
        scores.append(score)
        weights.append(_targets(score, arrays))
    return _merged(scores, weights)


def _outputs(graph: Graph, data: Handle, settings: Handle) -> Arrays:
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        path = Path(folder, "outputs.npz")
        handles = (graph.address, data.address, settings.address)
        world().check(library().lk_predict(world().pointer, *handles, bytes_of(path)))
        packed = world().from_first_rank("sharing predictions", path.read_bytes)
    with np.load(io.BytesIO(packed)) as outputs:
        return dict(outputs)


def predict_graph(graph: Graph, samples: Samples, given: Mapping[str, Setting]) -> dict[str, Array]:
    with world().together("predicting"):
        settings = make_settings(given, IN_PREDICT)
    chunks = samples.chunks(graph.inputs(), CHUNK_BYTES)
    first, *more = (_outputs(graph, data, settings) for data, _ in chunks)
    if any(part[name].shape[1:] != first[name].shape[1:] for part in more for name in first):
        raise refuse_on_all("the outputs of the batches differ in shape: predict them one by one")
    return {name: np.concatenate([part[name] for part in (first, *more)]) for name in first}


def graph_of(
    model: Any, data: object, example: object, dynamic_sequence: bool, settings: Mapping[str, Any]
) -> Graph:
    """`data` is a batch, all the samples, or paths."""
    if not is_module(model):
        return load_graph(model)
    return export_graph(
        model, lambda: example_of(data, settings) if example is None else example, dynamic_sequence
    )


def evaluate(
    model: Model,
    data: Data,
    *,
    example: object = None,
    dynamic_sequence: bool = False,
    **settings: Setting,
) -> Evaluation:
    """Scores a module, ONNX file or run on each sample once, in eval mode."""
    samples = Samples(data)
    graph = graph_of(model, samples.first, example, dynamic_sequence, settings)
    return evaluate_graph(graph, samples, settings)


def predict(
    model: Model,
    data: Data,
    *,
    example: object = None,
    dynamic_sequence: bool = False,
    **settings: Setting,
) -> dict[str, Array]:
    """Each output by name, in sample order and in eval mode. A module's is named "output"."""
    samples = Samples(data)
    graph = graph_of(model, samples.first, example, dynamic_sequence, settings)
    return predict_graph(graph, samples, settings)
