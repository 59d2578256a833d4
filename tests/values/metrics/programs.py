"""Draws whole programs from a seed, runs them, and works out apart from them what they should have logged."""

import math
import pickle
import random
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from by_hand import COLLECTIVES, ByHand
from kinds import KINDS, Shifted
from support import Bare, Mixed, distributed, make_trainer, plugin_warnings
from torch.utils.data import DataLoader

SAMPLES = 64
WAYS = ["step", "epoch", "epoch", "both", "returned", "object", "result", "total"]
SETS = ["news", "web", "books"]


class Use(NamedTuple):
    """One metric object, and what the program does with it."""

    key: str
    kind: str
    stages: tuple[str, ...]
    calls: bool
    keywords: bool
    logs: str
    """In the step: "step", "epoch", "both", or the "returned" value. In the hook: the "object", its "result" with a
    reset, or its running "total" without one."""
    resets: bool
    """Whether the epoch's start resets it needlessly."""
    tampers: bool
    """Whether its input and its results are overwritten afterwards."""
    in_list: bool
    peeks: bool
    """Whether each step calls its `compute()`."""


class Program(NamedTuple):
    seed: int
    ranks: int
    entry: str
    epochs: int
    training: range
    loaders: list[range]
    batch_size: int
    check_every: int | None
    sanity: int
    named: bool
    mixin: bool
    fast: bool
    uses: list[Use]
    collective: str | None = None
    """What each step does across ranks by itself."""
    communicates_first: bool = True
    """Whether it does so before it updates its metrics."""
    collects: str | None = None
    """Where its validation steps keep their outputs for the epoch-end hook: in a "list" or in "files"."""
    hook_collective: str | None = None
    """How that hook joins the ranks' lists."""
    edits: bool = False
    """Whether the steps read a metric's state, and the hook writes to it."""
    drop_last: bool = False
    shortens: bool = False


def draw(seed):
    rng = random.Random(seed)
    ranks, entry, batch_size = 1 + seed % 3, rng.choice(["fit"] * 4 + ["validate", "test"]), rng.randint(1, 4)
    uses = []
    for index in range(rng.randint(1, 4)):
        kind, logs = rng.choice(list(KINDS)), rng.choice(WAYS)
        if logs == "returned" and "groups" in KINDS[kind].traits:
            logs = "step"  # Lightning would repeat an earlier step's value for a group that a batch lacks
        choices = [("train",), ("val",), *([] if logs == "total" else [("train", "val")] * 2)]
        stages = rng.choice(choices) if entry == "fit" else ("val",)
        calls, keywords = logs == "returned" or rng.random() < 0.4, rng.random() < 0.2
        resets = logs != "total" and len(stages) == 1 and rng.random() < 0.2
        flags = (rng.random() < 0.4, rng.random() < 0.2, rng.random() < 0.15)
        uses.append(Use(f"{kind}{index}", kind, stages, calls, keywords, logs, resets, *flags))
    starts = rng.sample(range(16, SAMPLES - 10), rng.choice([1, 1, 2, 3]))
    training = range(rng.randint(2, 16))
    steps = math.ceil(math.ceil(len(training) / ranks) / batch_size)
    program = Program(
        *(seed, ranks, entry, rng.randint(1, 2), training),
        loaders=[range(start, start + rng.randint(1, 10)) for start in starts],
        batch_size=batch_size,
        check_every=rng.choice([None, rng.randint(math.ceil(steps / 3), steps)]),
        sanity=rng.choice([0, 1, 2]),
        named=rng.random() < 0.25,
        mixin=rng.random() < 0.5,
        fast=rng.random() < 0.8,
        uses=uses,
        collective=rng.choice([None] * 4 + list(COLLECTIVES)) if ranks > 1 else None,
        communicates_first=rng.random() < 0.5,
        collects=rng.choice([None, "list", "list", "files"]),
        hook_collective=rng.choice(list(COLLECTIVES)) if ranks > 1 else None,
        edits=rng.random() < 0.4,
    )
    has_full_batches = all(math.ceil(len(rows) / ranks) >= batch_size for rows in program.loaders)
    if not (program.collective or program.collects or program.edits):
        return program._replace(shortens=True)
    return program._replace(drop_last=has_full_batches and rng.random() < 0.5)


def samples(seed):
    """Scores that are all different, labels and groups."""
    rng = np.random.default_rng(seed)
    scores = ((rng.permutation(SAMPLES) + 0.5) / SAMPLES).astype(np.float32)
    return scores, rng.integers(2, size=SAMPLES), rng.integers(3, size=SAMPLES)


def overwrite(value):
    for part in value.values() if isinstance(value, dict) else [value]:
        if isinstance(part, torch.Tensor):
            part.zero_()


class Steps(ByHand):
    def __init__(self, program):
        super().__init__()
        self.program, self.data, self.events = program, list(map(torch.from_numpy, samples(program.seed))), []
        self.listed = [KINDS[use.kind].make() if use.in_list else None for use in program.uses]
        for use in program.uses:
            if not use.in_list:
                setattr(self, use.key, KINDS[use.kind].make())

    def used_in(self, stage):
        pairs = zip(self.program.uses, self.listed)
        return [(use, own if use.in_list else getattr(self, use.key)) for use, own in pairs if stage in use.stages]

    def note(self, *event):
        if not self.trainer.sanity_checking:
            self.events.append(event)

    def start(self, stage):
        for use, metric in self.used_in(stage):
            if use.resets:
                metric.reset()

    def step(self, stage, rows, loader):
        self.note(stage, loader, rows.tolist())
        self.keep(stage, rows)
        if self.program.communicates_first:
            self.communicate(rows)
        self.feed(stage, rows)
        if not self.program.communicates_first:
            self.communicate(rows)

    def feed(self, stage, rows):
        for use, metric in self.used_in(stage):
            traits, key = KINDS[use.kind].traits, f"{stage}_{use.key}"
            preds, target, groups = (column[rows] for column in self.data)
            if isinstance(metric, Shifted):
                preds += metric.next_offset(self)
            given = {"preds": preds, "target": target + preds if "floats" in traits else target}
            args, kwargs = ((), given) if use.keywords and "args" not in traits else (given.values(), {})
            value = (metric if use.calls else metric.update)(
                *args, **kwargs, **({"groups": groups} if "groups" in traits else {})
            )
            if isinstance(metric, Shifted):
                metric.check_traces()
            for tensor in (*given.values(), groups) if use.tampers else ():
                tensor.zero_()
            if use.peeks:
                metric.compute()
            if use.logs == "returned":
                self.log(key, value, on_step=True, on_epoch=False, batch_size=len(rows))
                if use.tampers:
                    overwrite(value)
            elif use.logs in ("step", "epoch", "both"):
                self.log(key, metric, on_step=use.logs != "epoch", on_epoch=use.logs != "step")

    def end(self, stage):
        self.note(stage, None, None)
        if stage == "val":
            self.join()
        for use, metric in self.used_in(stage):
            key = f"{stage}_{use.key}"
            if use.logs in ("object", "result", "total"):
                if use.tampers:
                    overwrite(metric.compute())
                self.log(key, metric if use.logs == "object" else metric.compute())
            if use.logs == "result":
                metric.reset()

    def on_train_epoch_start(self):
        self.start("train")

    def training_step(self, batch, batch_idx):
        self.step("train", batch, 0)
        return self.dummy_loss()

    def on_train_epoch_end(self):
        self.end("train")

    def on_validation_epoch_start(self):
        self.start("val")

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.step("val", batch, dataloader_idx)

    def on_validation_epoch_end(self):
        self.end("val")

    on_test_epoch_start, test_step, on_test_epoch_end = (
        on_validation_epoch_start,
        validation_step,
        on_validation_epoch_end,
    )


class Outcome(NamedTuple):
    rows: list
    events: list
    warnings: list[str]
    seen: list


def run(program, options, plugin=True):
    model = type("Model", (Steps, Mixed if program.mixin and plugin else Bare), {})(program)
    arguments = {"compile": False, "name_dataloaders": program.named, "fast_metrics": program.fast}
    trainer = make_trainer(
        plugin=plugin and arguments | {"drop_padding": "shorten" if program.shortens else True},
        max_epochs=program.epochs,
        num_sanity_val_steps=program.sanity,
        val_check_interval=program.check_every,
        **options,
    )
    loaders = [DataLoader(rows, program.batch_size, drop_last=program.drop_last) for rows in program.loaders]
    loaders = dict(zip(SETS, loaders)) if program.named else loaders
    with plugin_warnings() as said:
        if program.entry == "fit":
            trainer.fit(model, DataLoader(program.training, program.batch_size), loaders)
        else:
            getattr(trainer, program.entry)(model, loaders, verbose=False)
    return Outcome(trainer.logger.rows, model.events, said, model.seen)


def evaluated(program, rows):
    """The samples of a validation set that reach a step."""
    of_a_rank = math.ceil(len(rows) / program.ranks)
    return list(rows[: program.ranks * (of_a_rank - of_a_rank % program.batch_size)] if program.drop_last else rows)


def expected_series(program, use, outcomes, rank):
    """The values of each name, in order. Only the training samples, which a sampler shuffles, come from the run."""
    kind, data, series = KINDS[use.kind], samples(program.seed), defaultdict(list)
    earlier, epoch = [], []

    def expect(stage, rows, fork="", loader=None):
        value = kind.value(*(column[rows] for column in data[: 3 if "groups" in kind.traits else 2]))
        suffix = ""
        if loader is not None and stage == "val" and (program.named or len(program.loaders) > 1):
            suffix = f"/{SETS[loader]}" if program.named else f"/dataloader_idx_{loader}"
        for part, number in value.items() if isinstance(value, dict) else [("", value)]:
            name = f"{stage}_{use.key}{part and '/'}{part}"
            series[name + (fork if use.logs == "both" else "") + suffix].append(number)

    for events in zip(*(outcome.events for outcome in outcomes), strict=True):
        stage, loader, rows = events[rank]
        if stage not in use.stages:
            continue
        if rows is not None:
            epoch += [row for event in events for row in event[2]] if stage == "train" else []
            if use.logs in ("step", "both", "returned"):
                expect(stage, rows, "_step", loader)
            continue
        parts = [epoch] if stage == "train" else [evaluated(program, rows) for rows in program.loaders]
        whole, epoch = [row for part in parts for row in part], [] if stage == "train" else epoch
        if use.logs in ("epoch", "both"):
            for index, part in enumerate(parts):
                expect(stage, part, "_epoch", index)
            if program.named and stage == "val":
                expect(stage, whole, "_epoch")
        elif use.logs in ("object", "result", "total"):
            earlier = whole + (earlier if use.logs == "total" else [])
            expect(stage, earlier)
    return series


def may_be_inexact(program, use):
    """The limits that the docs state. Within them there must be the exact value, and no warning."""
    traits, has_step_values = KINDS[use.kind].traits, use.logs in ("step", "both")
    is_shared = len(use.stages) > 1 or ("val" in use.stages and (len(program.loaders) > 1 or program.sanity))
    has_padding = "val" in use.stages and any(len(rows) % program.ranks for rows in program.loaders)
    if has_padding and ("once" in traits or "single" in traits):  # an update that communicates, or cannot run twice
        return True
    return ("local" in traits and program.ranks > 1) or (
        "single" in traits and bool(is_shared or has_step_values or use.calls)
    )


def agrees(found, wanted):
    return len(found) == len(wanted) and all(
        want is None or math.isclose(got, want, rel_tol=1e-4, abs_tol=1e-5) for got, want in zip(found, wanted)
    )


def series_of(rows):
    series = defaultdict(list)
    for _, row in rows:
        for name, value in row.items():
            series[name].append(value)
    return series


def names(text, use):
    """By its key, or by its path where it is not logged yet."""
    return use.key in text or (use.in_list and f"'listed.{use.key[-1]}'" in text)


def differences(program, outcomes):
    said = [text for outcome in outcomes for text in outcome.warnings]
    for use in program.uses:  # a running total is what this program means, but the callback cannot know
        if use.logs == "total":
            said = [text for text in said if not (names(text, use) and "covers earlier epochs" in text)]
    said = [text for text in said if "in 'tally', as" not in text]  # its input has no rows
    excused = [use for use in program.uses if may_be_inexact(program, use)]
    suspects = [use for use in program.uses if "suspect" in KINDS[use.kind].traits and program.ranks > 1]
    yield from (f"needless warning: {text}" for text in said if not any(names(text, u) for u in excused + suspects))
    for use in program.uses:
        was_warned_of = use in excused and any(names(text, use) for text in said)
        for rank, outcome in enumerate(() if was_warned_of else outcomes):
            found = {n: own for n, own in series_of(outcome.rows).items() if n.partition("_")[2].startswith(use.key)}
            wanted = expected_series(program, use, outcomes, rank)
            for name in sorted(found.keys() | wanted.keys()):
                if not agrees(found.get(name, []), wanted[name]):
                    yield f"{name} on rank {rank} is {found.get(name)} instead of {wanted[name]}, for {use}"
                    break


def differences_from_plain_lightning(program, outcome):
    """Of the part of the program that it can run: each value that it gets right is in the same row with the plugin."""
    uses = [use for use in program.uses if "parts" not in KINDS[use.kind].traits and not use.in_list]
    uses = [use for use in uses if use.calls or use.logs not in ("step", "both")]
    if program.named or not uses:
        return
    try:
        plain = run(program._replace(uses=uses), {}, plugin=False)
    except ValueError:  # validation has emptied a metric that training shares
        return
    for use in uses if not outcome.warnings else ():
        for name, wanted in expected_series(program, use, [plain], 0).items():
            theirs, ours = ([(step, row[name]) for step, row in own.rows if name in row] for own in (plain, outcome))
            is_right = None not in wanted and agrees([value for _, value in theirs], wanted)
            if is_right and not (len(theirs) == len(ours) and np.allclose(theirs, ours, 1e-4, 1e-5, equal_nan=True)):
                yield f"{name} is {ours}, but {theirs} on plain Lightning"


def differences_in_what_was_seen(program, outcome, options):
    """Batches, gathered outputs, files and states, as the program's own code has met them."""
    if program.shortens:
        return
    plain = run(program._replace(uses=[]), options, plugin=False)
    for ours, theirs in zip(outcome.seen, plain.seen, strict=True):
        if ours != theirs:
            yield f"the program saw {ours}, but {theirs} on plain Lightning"


def failures(seeds, seconds=120):
    """What is wrong with the programs of these seeds. Those with as many ranks share their processes."""
    found = {}
    for ranks in (1, 2, 3):
        waiting = [program for program in map(draw, seeds) if program.ranks == ranks]
        while waiting:
            finished, error = run_together(waiting, seconds)
            for program, (outcomes, plain) in zip(waiting, finished):
                found[program.seed] = [*differences(program, outcomes), *plain]
            if error:
                found[waiting[min(len(finished), len(waiting) - 1)].seed] = [error]
            waiting = waiting[len(finished) + 1 :]
    return {seed: problems for seed, problems in sorted(found.items()) if problems}


def run_together(programs, seconds):
    """The outcomes up to the first program that fails or hangs, and its error."""
    folder, ranks, error = Path(tempfile.mkdtemp(dir=".")).resolve(), programs[0].ranks, None

    def work(rank, ddp):
        for program in programs:
            outcome = run(program, ddp)
            plain = list(differences_from_plain_lightning(program, outcome)) if ranks == 1 else []
            plain += differences_in_what_was_seen(program, outcome, ddp)
            (folder / f"{program.seed}-{rank}").write_bytes(pickle.dumps((outcome, plain)))

    try:
        if ranks == 1:
            work(0, {})
        else:
            distributed(ranks, work, seconds)
    except Exception:
        error = traceback.format_exc()
    finished = []
    for program in programs:
        if not all(map(Path.exists, paths := [folder / f"{program.seed}-{rank}" for rank in range(ranks)])):
            break
        outcomes, plain = zip(*(pickle.loads(path.read_bytes()) for path in paths))
        finished.append((outcomes, [text for texts in plain for text in texts]))
    return finished, error
