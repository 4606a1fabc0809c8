"""Both modes over the slower links, which the setting `topology` forces."""

import pytest
import test_ep_low_latency
import test_ep_normal
from ep_ranks import Rank, on_ranks


@pytest.mark.parametrize(
    "settings",
    [
        {"topology": "host"},
        {"topology": "1,2"},
        {"topology": "network", "backend": "tcp", "shared_memory": "off"},
    ],
    ids=lambda settings: settings["topology"],
)
@on_ranks(3)
def test_random_shapes_and_routes(me: Rank, settings: dict[str, str]) -> None:
    test_ep_low_latency.random_steps(me, range(300, 308), settings=settings)
    test_ep_normal.random_steps(me, range(400, 406), settings=settings)
