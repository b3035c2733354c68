"""The decode kernel's draft logits are those of the makers' code too, from the makers' files."""

import pytest
from trained_drafts.recordings import draft_logits
from trained_drafts.test_logits import (
    RECORDED,
    SHORTLISTED,
    TOLERANCE,
    assert_same_candidates,
    opened,
    with_a_moved_tap,
)

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend

DEVICES = [("emulator", "cpu"), pytest.param("cuda", "cuda:0", marks=pytest.mark.gpu)]


def kernel(checkpoint, kind, device):
    options = KernelOptions(num_sms=2 if kind == "emulator" else None)
    return open_backend(BackendChoice(kind, device, "under test"), checkpoint, 2, 128, options)


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize(("kind", "device"), DEVICES)
@pytest.mark.gpu_sample("name", ["mtp-experts", "dflash-sliding", "speculators-eagle3", "dflash2"])
@pytest.mark.apart
def test_logits_are_the_makers(tmp_path, kind, device, name):
    def error(checkpoint):
        # Penalties cannot steer a block that samples all at once, but its logits do not depend on its drafts.
        found = draft_logits(kernel(checkpoint, kind, device), all_right=len(checkpoint.graph.passes) > 1)
        return ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max()

    checkpoint, wanted = opened(tmp_path, name)
    assert error(checkpoint) < TOLERANCE
    assert error(with_a_moved_tap(checkpoint)) > 2 * TOLERANCE  # the same build, with another table


@pytest.mark.parametrize("name", SHORTLISTED)
@pytest.mark.parametrize(("kind", "device"), DEVICES)
@pytest.mark.gpu_sample("name", ["assistant-best"])
@pytest.mark.apart
def test_only_the_makers_candidates_may_be_drafted(tmp_path, kind, device, name):
    checkpoint, wanted = opened(tmp_path, name)
    assert_same_candidates(kernel(checkpoint, kind, device), wanted)
