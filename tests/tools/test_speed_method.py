"""How turns become a fraction of the roofline, on made-up timings."""

import os
import sys

import pytest

import intelgemm as ig
from intelgemm._bench import bench, rival
from intelgemm._bench.probe import Probe, cold_bytes
from intelgemm._bench.shapes import HEADLINE, SHORT, Shape
from intelgemm._bench.speed import Turns, against_roofline, at_best_bandwidth, spread_warning
from intelgemm._machine import memory


def fraction_and_kept(rooflines):
    """For a kernel that reads 24 GB/s whatever the host gives."""
    bursts = [Turns(us={0: [1.0] * 3}, reads={0: [gbps] * 3}) for gbps in rooflines]
    speed = at_best_bandwidth(bursts).speed(0, 24_000)
    return speed["fraction"], speed["kept"]


@pytest.mark.parametrize("fast", [10, 50, 90])
def test_runs_agree_however_long_the_host_is_slow(fast):
    assert fraction_and_kept([48.0] * fast + [30.0] * (100 - fast)) == pytest.approx((0.5, fast / 100))


def test_a_steady_host_keeps_every_turn_and_a_fluke_sets_no_bar():
    assert fraction_and_kept([29.0, 30.0, 31.0] * 10 + [60.0]) == pytest.approx((0.8, 1))


def test_a_short_run_sees_an_unsteady_host_too():
    assert fraction_and_kept([10.0, 20.0, 30.0, 48.0]) == pytest.approx((0.5, 0.25))


def test_only_a_wide_spread_asks_for_another_run():
    def speed(*us):
        return Turns(us={0: list(us)}, reads={0: [48.0] * 3}).speed(0, 24_000)

    steady, noisy = speed(1.0, 1.01, 1.02), speed(0.5, 1.0, 2.0)
    assert spread_warning([steady]) == ""
    assert "spread by up to 0.75: measure again" in spread_warning([steady, noisy])


@pytest.mark.thorough
def test_the_roofline_is_the_best_read_now_and_not_the_best_at_the_start():
    probe = Probe(ig.Team())
    later = probe.finalists[5]
    probe.gbps = lambda read: 48.0 if read == later else 30.0
    assert against_roofline({0: lambda: 1.0}, probe, 0).speed(0, 24_000)["fraction"] == 0.5


def test_a_rival_may_print_and_its_last_words_are_kept():
    program = "print('banner'); from intelgemm._bench import rival; rival.serve(lambda text: 1 / int(text))"
    with rival.process("them", [sys.executable, "-c", program], os.environ) as turn:
        assert turn("4") == 0.25
        with pytest.raises(OSError, match=r"of them ended with status 1: ZeroDivisionError"):
            turn("0")


def test_shapes_go_together_as_far_as_there_is_room(monkeypatch):
    team = ig.Team()
    monkeypatch.setattr(memory, "memory_of_node", lambda *_: None)
    monkeypatch.setattr(memory, "room_in_process", lambda _: 1 << 50)
    assert bench.groups(HEADLINE + SHORT, team) == [HEADLINE + SHORT]
    assert list(map(len, bench.groups([Shape(mb, 4096, 4096) for mb in range(1, 20)], team))) == [8, 8, 3]
    monkeypatch.setattr(memory, "room_in_process", lambda _: int(2.5 * cold_bytes(team)))
    assert bench.groups(HEADLINE, team) == [HEADLINE[:2], HEADLINE[2:]]
