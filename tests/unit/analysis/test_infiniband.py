"""What RDMA ports add to a verdict, and what they must not take from it."""

import pytest

from hangdoctor.analysis.pipeline import analyse
from hangdoctor.report.verdict import verdict_of
from tests.unit.gpu_jobs import BUSY_PORT, COLD, HOT, IDLE, IN_CUDA, ON_A_SOCKET, gist, on_gpus, port
from tests.unit.jobs import FUTEX, waiter
from tests.unit.recorded_jobs import call, records

C10D = "torch/distributed/distributed_c10d.py"
USED = {"port_xmit_data": (10**12, 10**12)}
FAILING = {
    "went down while": port("ACTIVE", "DOWN"),
    "went down while it": port(link_downed=(3, 4)),
    "is down": port("DOWN", "DOWN", link_downed=(1, 1), **USED),
    "symbol_error rose by 70": port(symbol_error=(5, 75)),
    "local_ack_timeout_err rose by 2": port(local_ack_timeout_err=(0, 2)),
}


def all_wait(*ports, card=COLD):
    return on_gpus([IN_CUDA], [IN_CUDA], gpus=[card, card], ports=ports, flight_records=tuple(records([[call(5)]] * 2)))


@pytest.mark.parametrize("busy", [BUSY_PORT, port(port_rcv_data=(0, 10**7)), port(rx_bytes=(0, 10**8), opened=None)])
def test_a_long_transfer_is_no_hang_and_no_progress(busy):
    assert gist(all_wait(busy)) == ("unknown", "transport", None)
    assert gist(on_gpus([IN_CUDA], gpus=[COLD], ports=(busy,)))[:2] == ("unknown", "gpu_kernel")


@pytest.mark.parametrize(
    "ports",
    [
        [port(port_xmit_data=(10**12, 10**12 + 5000), symbol_error=(9, 9), link_downed=(2, 2))],
        [port(port_xmit_data=(10**12, 0), symbol_error=(9, 0))],
        [port("DOWN", "DOWN", link_downed=(0, 0), port_xmit_data=(0, 0))],
        [port("DOWN", "ACTIVE")],
        [port("ACTIVE", None)],
        [port("ACTIVE", **USED)],
        [port(**USED), port("DOWN", "DOWN", number=2, link_downed=(1, 1), **USED)],
        [port("DOWN", "DOWN", opened=None, link_downed=(1, 1), **USED)],
    ],
)
def test_quiet_reset_and_unused_ports_say_nothing(ports):
    analysis = analyse(all_wait(*ports))
    assert (analysis.conclusion.state, analysis.conclusion.cause, analysis.findings) == ("hung", "transport", [])


@pytest.mark.parametrize("says", FAILING)
def test_a_failing_port_is_named(says):
    verdict = verdict_of(
        analyse(all_wait(port(number=2, **USED) if says != "is down" else port("DOWN"), FAILING[says]))
    )
    assert (verdict.state, verdict.cause, verdict.culprit.host) == ("hung", "transport", "host")
    assert "port mlx5_3:1 of host" in verdict.summary and says in verdict.summary


def test_a_failing_port_alone_shows_no_hang():
    assert gist(all_wait(port("ACTIVE", "DOWN"), card=HOT))[0] == "unknown"
    assert gist(all_wait(port(port_xmit_data=(0, 10**10), symbol_error=(0, 1))))[0] == "unknown"


@pytest.mark.parametrize("any_port", [BUSY_PORT, *FAILING.values()])
@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([IN_CUDA, ON_A_SOCKET], ("hung", "socket_wait")),
        ([waiter(f"barrier {C10D}", call=FUTEX), waiter(f"broadcast {C10D}", call=FUTEX)], ("hung", "rank_mismatch")),
        ([waiter(call=FUTEX)], ("hung", "unknown")),
        ([waiter(state="R", counts=True)], ("progressing", None)),
    ],
)
def test_no_port_outranks_what_the_stacks_show(any_port, ranks, expected):
    capture = on_gpus(*([main] for main in ranks), gpus=[COLD, IDLE][: len(ranks)], ports=(any_port,))
    assert gist(capture)[:2] == expected
