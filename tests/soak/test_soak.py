"""The soak, in brief."""

import pytest

from clsched.limits import MIB
from tests.soak.growth import Usage, growth


@pytest.mark.slow
async def test_a_short_soak(tmp_path):
    from tests.soak.run import soak  # Importing it makes an array that is larger than the server's device.

    outcomes = await soak(tmp_path, 1200, seed=1, lives=1, restarts=2)
    assert outcomes.pop("restarts") == {"SIGKILL": 1, "SIGTERM": 1}
    assert outcomes.pop("killed clients")
    assert all(each["right"] for each in outcomes.values())
    assert all(any(each[end] for each in outcomes.values()) for end in ("cancelled", "DEADLINE_EXCEEDED"))


@pytest.mark.parametrize(("field", "step"), [("resident_bytes", 6 * MIB), ("threads", 2), ("descriptors", 2)])
def test_steady_growth_is_a_leak_and_filling_a_pool_is_not(field, step):
    def judged(steps, round_jobs=10_000):
        return growth({round_jobs * n: Usage(0, 0, 0)._replace(**{field: step * k}) for n, k in enumerate(steps, 1)})

    (found,) = judged(range(12))
    assert found.startswith(f"{field} rose")
    assert judged([0, 10, 20, *[30] * 9]) == []
    assert judged(range(12), round_jobs=1000) is None
