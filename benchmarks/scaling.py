"""The sync across ranks, and growth with the samples and the metrics. The ranks run on the CPU, with gloo."""

import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torchmetrics as tm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from torchmetrics import classification as C

from lightning_compile_metrics import EpochMetric

from .harness import Row, Settings, check_same, five_metrics, ratio
from .kernels import Scorer, scored_batches

TWO_RANKS = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}


def on_ranks(work: Callable[[], Any], ranks: int = 2) -> Any:
    with tempfile.TemporaryDirectory() as folder:

        def main(rank: int) -> None:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
            Path(folder, str(rank)).write_bytes(pickle.dumps(work()))
            torch.distributed.barrier()
            os._exit(0)

        torch.multiprocessing.start_processes(main, nprocs=ranks, start_method="fork")
        return pickle.loads(Path(folder, "0").read_bytes())


def ten_metrics(copies: int = 1, stores_scores: bool = True) -> tm.MetricCollection:
    kinds = [
        C.MulticlassAccuracy,
        C.MulticlassF1Score,
        C.MulticlassPrecision,
        C.MulticlassRecall,
        C.MulticlassSpecificity,
    ]
    kinds += [C.MulticlassJaccardIndex, C.MulticlassMatthewsCorrCoef, C.MulticlassCohenKappa]
    kinds += [
        partial(kind, thresholds=None if stores_scores else 20)
        for kind in (C.MulticlassAUROC, C.MulticlassAveragePrecision)
    ]
    return tm.MetricCollection({f"m{index}": kind(10) for index, kind in enumerate(kinds * copies)})


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that torch had allocated at once during `work`."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


class TimesItsEnd(Scorer):
    def on_validation_batch_end(self, *args: Any) -> None:
        torch.distributed.barrier()
        self.started = time.perf_counter()

    def on_validation_end(self) -> None:
        self.seconds = time.perf_counter() - self.started


class Traffic(TorchDispatchMode):
    """The bytes of all tensors that this rank hands to torch.distributed, to be sent or to be filled."""

    bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            self.bytes += sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        return operator(*args, **kwargs or {})


def exchange(settings: Settings) -> Iterator[Row]:
    """One large summed state and five small ones. Cohen's kappa keeps a confusion matrix, and gives a scalar."""
    cpu = Settings("cpu", settings.rounds)

    def validate(name: str, ranks: int, results: dict) -> float:
        metrics = tm.MetricCollection({"kappa": C.MulticlassCohenKappa(1000), **dict(five_metrics(1000).items())})
        data = DataLoader([scored_batches(ranks, 256, 1000, "cpu")[torch.distributed.get_rank()]], batch_size=None)
        trainer = cpu.trainer({} if name == "ours" else None, **{**TWO_RANKS, "devices": ranks})
        results[name] = trainer.validate(model := TimesItsEnd(metrics), data, verbose=False)
        return model.seconds

    def work(ranks: int) -> Any:
        results, sent = {}, {}
        times = cpu.interleaved({name: partial(validate, name, ranks, results) for name in ("plain", "ours")})
        check_same(results)
        for name in times:
            with Traffic() as traffic:
                validate(name, ranks, results)
            sent[name] = f"{traffic.bytes / 1e6:.2f} MB, {statistics.median(times[name]) * 1000:.0f} ms"
        return sent

    for ranks in (2, 4, 8):
        sent = on_ranks(partial(work, ranks), ranks)
        text = f"bytes per rank and time at the epoch's end on {ranks} ranks, with a 1,000-class matrix"
        yield Row(text, sent["ours"], f"plain Lightning {sent['plain']}")


def sync(settings: Settings) -> Iterator[Row]:
    cpu = Settings("cpu", 5 * settings.rounds)  # a round is short, and gloo's waits vary much

    def validate(name: str, results: dict) -> float:
        model = TimesItsEnd(ten_metrics())
        data = DataLoader(scored_batches(8, 64, 10, "cpu")[torch.distributed.get_rank() :: 2], batch_size=None)
        results[name] = cpu.trainer({} if name == "ours" else None, **TWO_RANKS).validate(model, data, verbose=False)
        return model.seconds

    def work() -> Any:
        results: dict = {}
        times = cpu.interleaved({name: partial(validate, name, results) for name in ("plain", "ours")})
        check_same(results)
        return times

    times = on_ranks(work)
    text = "epoch end of ten metrics on 2 ranks; over plain Lightning"
    plain = f"plain Lightning {1000 * statistics.median(times['plain']):.0f} ms"
    yield Row(text, f"{ratio(times, 'ours', 'plain'):.2f}", plain, "at most 0.33")


def sync_memory(settings: Settings) -> Iterator[Row]:
    def work(samples: int, metrics: tm.MetricCollection) -> int:
        data = DataLoader(scored_batches(samples // 1000, 500, 10, "cpu"), batch_size=None)
        model = Scorer(metrics)
        return peak_bytes(lambda: Settings("cpu", 1).trainer({}, **TWO_RANKS).validate(model, data, verbose=False))

    sizes, storing = (100_000, 1_000_000), tm.MetricCollection([EpochMetric(lambda scores, labels: len(labels))])
    for samples in sizes:
        share = on_ranks(partial(work, samples, storing)) / (samples * (10 * 4 + 8))
        text = f"peak memory of one of 2 ranks that store {samples:,} predictions; over the data's size"
        yield Row(text, f"{share:.2f}", "", "under 3")
    few, many = (on_ranks(partial(work, samples, five_metrics(10))) for samples in sizes)
    yield Row("peak memory of five metrics on 2 ranks; 1,000,000 samples over 100,000", f"{many / few:.2f}", "", "1")


def tenfold(settings: Settings) -> Iterator[Row]:
    def prepare(batches: int, copies: int, stores_scores: bool) -> Callable[[], object]:
        model = Scorer(ten_metrics(copies, stores_scores))
        return partial(settings.trainer({}).validate, model, DataLoader(data[:batches], batch_size=None), verbose=False)

    data = scored_batches(200, 500, 10, settings.device)
    for stores_scores, kind in ((False, "ten metrics that sum"), (True, "ten metrics, two of which store scores")):
        sizes = {"base": (20, 1), "samples": (200, 1), "metrics": (20, 10)}
        makers = {name: partial(prepare, *size, stores_scores) for name, size in sizes.items()}
        times = settings.interleaved({name: lambda make=make: settings.timed(make()) for name, make in makers.items()})
        memory = {name: peak_bytes(make()) for name, make in makers.items()} if settings.device == "cpu" else {}
        for grown in ("samples", "metrics"):
            found = f"time {ratio(times, grown, 'base'):.1f}" + (
                f", memory {memory[grown] / memory['base']:.1f}" if memory else ""
            )
            yield Row(f"{kind}, 10,000 samples; ten times the {grown} over that", found)
