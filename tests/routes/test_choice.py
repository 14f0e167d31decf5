import pytest

import gds_store as gs
from gds_store.machine.platform import Obstacle
from gds_store.routes.choice import Facts, choose
from tests.support import MIB

IDEAL = Facts(transfer_bytes=64 * MIB, uncached=True, obstacle=None)
BLOCKED = IDEAL._replace(obstacle=Obstacle("the disk is odd", "Get another."))


@pytest.mark.parametrize(
    ("transfer", "gds", "route", "reason"),
    [
        (IDEAL, "auto", "cufile", "large and uncached"),
        (IDEAL, "never", "bounce", 'gds="never"'),
        (BLOCKED, "auto", "bounce", "the disk is odd"),
        (IDEAL._replace(transfer_bytes=MIB), "auto", "bounce", "transfer is too small"),
        (IDEAL._replace(uncached=False), "auto", "bounce", "page cache"),
        (Facts(1, False, None), "require", "cufile", 'gds="require"'),
    ],
)
def test_choose(transfer, gds, route, reason):
    choice = choose(transfer, gds)
    assert choice.route == route
    assert reason in choice.reason


def test_require_gives_the_cause_and_the_fix():
    with pytest.raises(gs.GdsUnavailable, match=r"^the disk is odd\. Get another\.$"):
        choose(BLOCKED, "require")
