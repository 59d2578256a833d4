"""Random programs log what scikit-learn, arithmetic and plain Lightning say. `scripts/random-programs` runs more."""

import programs
import pytest
from support import distributed

SEEDS = [*range(81), 553]


@pytest.mark.filterwarnings("ignore")  # the plugin's own are collected and judged for each program
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_random_programs(ranks):
    assert programs.failures([seed for seed in SEEDS if programs.draw(seed).ranks == ranks]) == {}


def test_the_seeds_reach_every_kind_of_metric_and_way_to_log():
    uses = [use for seed in SEEDS for use in programs.draw(seed).uses]
    assert {use.kind for use in uses} == set(programs.KINDS)
    drawn = list(map(programs.draw, SEEDS))
    assert {program.collective for program in drawn} == {None, *programs.COLLECTIVES}
    assert all(any(getattr(program, trait) for program in drawn) for trait in ("edits", "drop_last", "shortens"))
    assert {use.logs for use in uses} == set(programs.WAYS)


@pytest.mark.filterwarnings("ignore")
def test_the_check_sees_a_shortened_batch():
    program = programs.draw(1)._replace(uses=[], loaders=[range(3)], batch_size=2, collective=None, collects=None)
    program = program._replace(entry="test", drop_last=False, shortens=False)

    def work(rank, ddp):
        shortened = programs.run(program._replace(shortens=True), ddp)
        return bool(list(programs.differences_in_what_was_seen(program, shortened, ddp)))

    assert any(distributed(2, work))


def test_the_check_sees_what_plain_lightning_gets_wrong():
    use = programs.Use("sums0", "sums", ("val",), False, False, "epoch", False, False, False, False)
    program = programs.draw(0)._replace(loaders=[range(20, 25), range(30, 35)], named=False, uses=[use])
    assert not list(programs.differences(program, [programs.run(program, {})]))
    assert list(programs.differences(program, [programs.run(program, {}, plugin=False)]))
