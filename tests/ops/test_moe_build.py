"""The kernel for a layer of experts compiles, and ptxas keeps its pipeline whole."""

import pytest

from legato.ops.moe_variant import Variant
from legato.plan.formats import Format


@pytest.mark.parametrize("tiles", [None, *Format], ids=lambda tiles: "rows" if tiles is None else tiles.name)
def test_it_compiles_without_a_spill_or_a_serialised_product(tiles):
    cubin = Variant(tiles).compile()
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)
    assert not cubin.serialises_wgmma, cubin.log
    assert "warning" not in cubin.log
    assert "setmaxnreg ignored" not in cubin.log
