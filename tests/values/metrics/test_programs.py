"""Random programs log what scikit-learn, arithmetic and plain Lightning say. `scripts/random-programs` runs more."""

import programs
import pytest

SEEDS = [*range(81), 553]


@pytest.mark.filterwarnings("ignore")  # the plugin's own are collected and judged for each program
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_random_programs(ranks):
    assert programs.failures([seed for seed in SEEDS if programs.draw(seed).ranks == ranks]) == {}


def test_the_seeds_reach_every_kind_of_metric_and_way_to_log():
    uses = [use for seed in SEEDS for use in programs.draw(seed).uses]
    assert {use.kind for use in uses} == set(programs.KINDS)
    assert {use.logs for use in uses} == set(programs.WAYS)


def test_the_check_sees_what_plain_lightning_gets_wrong():
    use = programs.Use("sums0", "sums", ("val",), False, False, "epoch", False, False, False, False)
    program = programs.draw(0)._replace(loaders=[range(20, 25), range(30, 35)], named=False, uses=[use])
    assert not list(programs.differences(program, [programs.run(program, {})]))
    assert list(programs.differences(program, [programs.run(program, {}, plugin=False)]))
