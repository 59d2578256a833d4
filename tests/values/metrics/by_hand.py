"""What a random program does by itself, across ranks and to a metric's states. It notes all that it sees."""

import json
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.distributed import _functional_collectives as functional


def all_reduce(module, rows):
    dist.all_reduce(total := rows.clone())
    return total


def all_gather(module, rows):
    dist.all_gather(parts := [torch.empty_like(rows) for _ in range(dist.get_world_size())], rows)
    return torch.stack(parts)


def gather_objects(module, rows):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), rows.tolist())
    return torch.tensor(parts)


def functional_gather(module, rows):
    with warnings.catch_warnings(action="ignore"):  # its name differs between versions of torch
        return functional.all_gather_tensor(rows, 0, dist.group.WORLD) + 0


def pass_to_the_next_rank(module, rows):
    rank, size, received = dist.get_rank(), dist.get_world_size(), torch.empty_like(rows)
    sending = dist.isend(rows, (rank + 1) % size)
    dist.recv(received, (rank - 1) % size)
    sending.wait()
    return received


def gather_a_list(module, rows):
    return torch.stack(module.all_gather(rows.tolist()))


COLLECTIVES = {
    function.__name__: function
    for function in (all_reduce, all_gather, gather_objects, functional_gather, pass_to_the_next_rank, gather_a_list)
}


class Tally(tm.Metric):
    """Holds its latest batch only, as NeMo's classification report does."""

    full_state_update = True

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0), "sum")

    def update(self, total):
        self.total = total

    def compute(self):
        return self.total


class ByHand:
    def __init__(self):
        super().__init__()
        self.seen, self.outputs, self.totals = [], [], []
        self.tally, self.other = Tally(), Tally()

    def communicate(self, rows):
        if self.program.collective:
            self.seen.append(("gathered", COLLECTIVES[self.program.collective](self, rows).tolist()))

    def keep(self, stage, rows):
        self.seen.append((stage, rows.tolist()))
        if stage == "val" and self.program.collects:
            self.outputs.append(rows)
        if stage == "val" and self.program.edits:
            self.tally.update(rows.sum())
            self.totals.append(self.tally.total)
            self.seen.append(("state", int(self.tally.total)))

    def join(self):
        outputs, totals, self.outputs, self.totals = self.outputs, self.totals, [], []
        if self.program.collects == "files":
            self.seen.append(("files", self.join_files(torch.cat(outputs).tolist())))
        elif self.program.collects and self.program.hook_collective:
            self.seen.append(("joined", COLLECTIVES[self.program.hook_collective](self, torch.cat(outputs)).tolist()))
        if self.program.edits:
            self.other.update(totals[0])
            first = int(self.other.compute())
            self.tally.total = sum(totals)
            self.seen.append(("edited", first, int(self.tally.compute())))

    def join_files(self, outputs):
        Path(f"outputs-{self.global_rank}.json").write_text(json.dumps(outputs))
        self.trainer.strategy.barrier()
        of_ranks = [json.loads(Path(f"outputs-{rank}.json").read_text()) for rank in range(self.trainer.world_size)]
        self.trainer.strategy.barrier()
        return of_ranks
