"""The decode kernel's draft logits are those of the makers' code too, from the makers' files."""

import pytest
from trained_drafts.recordings import draft_logits
from trained_drafts.test_logits import RECORDED, TOLERANCE, opened

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend

DEVICES = [("emulator", "cpu"), pytest.param("cuda", "cuda:0", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("name", [name for name in RECORDED if not name.endswith(("dflash2", "assistant"))])
@pytest.mark.parametrize(("kind", "device"), DEVICES)
@pytest.mark.gpu_sample("name", ["mtp-experts", "dflash-sliding", "speculators-eagle3"])
@pytest.mark.apart
def test_logits_are_the_makers(tmp_path, kind, device, name):
    checkpoint, wanted = opened(tmp_path, name)
    options = KernelOptions(num_sms=2 if kind == "emulator" else None)
    backend = open_backend(BackendChoice(kind, device, "under test"), checkpoint, 2, 128, options)
    # Penalties cannot steer a block that samples all at once, but its logits do not depend on its drafts.
    found = draft_logits(backend, all_right="dflash" not in name)
    assert ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < TOLERANCE
