import pytest

import gds_store as gs
from gds_store.routes.choice import DeviceTransfer, choose
from gds_store.routes.platform import Obstacle
from tests.support import MIB

IDEAL = DeviceTransfer(nbytes=64 * MIB, runs=1, uncached=True, obstacle=None)
BLOCKED = IDEAL._replace(obstacle=Obstacle("the disk is odd", "Get another."))


@pytest.mark.parametrize(
    ("transfer", "gds", "route", "reason"),
    [
        (IDEAL, "auto", "cufile", "large and uncached"),
        (IDEAL, "never", "bounce", 'gds="never"'),
        (BLOCKED, "auto", "bounce", "the disk is odd"),
        (IDEAL._replace(nbytes=MIB), "auto", "bounce", "transfer is too small"),
        (IDEAL._replace(runs=1000), "auto", "bounce", "ranges are too small"),
        (IDEAL._replace(uncached=False), "auto", "bounce", "page cache"),
        (DeviceTransfer(1, 1, False, None), "require", "cufile", 'gds="require"'),
    ],
)
def test_choose(transfer, gds, route, reason):
    choice = choose(transfer, gds)
    assert choice.route == route
    assert reason in choice.reason


def test_require_gives_the_cause_and_the_fix():
    with pytest.raises(gs.GdsUnavailable, match=r"^the disk is odd\. Get another\.$"):
        choose(BLOCKED, "require")
