"""Two processes on one GPU, whose kernels write each other's inboxes.

They take turns by time slice, so every exchange costs milliseconds, and replies are short.
"""

import gc
from contextlib import closing
from ipaddress import ip_address

import psutil
import pytest
import torch
from distributed.processes_rig import followers_of, process_groups_of_threads
from reference import assert_within_tolerance

from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.placement import place_ranks
from legato.backends.protocol import Row, SamplingMetadata, SequenceInput
from legato.checkpoint.checkpoint import open_checkpoint
from legato.distributed.processes import Opening, ProcessRanks
from legato.errors import DeviceError
from legato.model.spec import Split
from legato.oracle.masks import random_masks
from legato.oracle.report import Status
from legato.oracle.trace.record import STEPS
from legato.oracle.trace.run import trace_model
from legato.oracle.trace.summary import summary
from legato.oracle.verify import verify

pytestmark = pytest.mark.gpu

TOKENS = torch.randint(600, (48,), generator=torch.Generator().manual_seed(0)).tolist()
PAGES, POSITIONS = range(8), 512
# Equally many SMs give both placements one plan. The deadline allows for a GPU that other tests share.
OPTIONS = KernelOptions(num_sms=8, deadline_seconds=40, max_launch_steps=3)


def open_ranks(folder, device, options=OPTIONS):
    choice = place_ranks(device, Split(2))
    assert choice.name == "cuda"
    return open_backend(choice, open_checkpoint(folder), len(PAGES), POSITIONS, options)


def decode(backend):
    """Six launches, so each half of the inbox is cleared and used again. The last has masks."""
    logits = backend.logits(Row(0, PAGES), TOKENS[:8])
    sampling = SamplingMetadata(600, temperature=1.0, seed=1)
    tokens = [*backend.decode(Row(8, PAGES), TOKENS[8], 5, sampling)]
    masked = SequenceInput(Row(8, PAGES), TOKENS[8:9], sampling, mask=random_masks(600))
    return logits, tokens + [sampled.token for (sampled,) in backend.decode_batch([masked], 3)]


def test_two_processes_compute_what_two_ranks_in_one_launch_do(tiny_model):
    folder = tiny_model("mistral")
    together = open_ranks(folder, "cuda:0")
    with closing(together.group):
        logits, tokens = decode(together)

    apart = open_ranks(folder, "cuda:0,cuda:0")
    (follower,) = followers_of(apart)
    with closing(apart.group):
        found_logits, found_tokens = decode(apart)
        assert_within_tolerance(found_logits, folder, TOKENS[:8])
        assert torch.equal(found_logits, logits)
        assert found_tokens == tokens

        for _ in range(3):  # each drops an inbox, and the next frees it
            apart.configure(OPTIONS)
            gc.collect()
        assert len(apart.group._shared._regions) == 2
        apart.prefill(Row(0, PAGES), TOKENS[:42])
        assert_within_tolerance(apart.logits(Row(42, PAGES), TOKENS[42:]), folder, TOKENS, 42)
    assert (apart.group.failure, follower.poll()) == (None, 0)


@pytest.mark.apart
def test_verify_reaches_kernels_in_other_processes(tiny_model, one_width):
    report = verify(
        tiny_model("olmoe"),
        device="cuda:0,cuda:0",
        tensor_parallel_size=2,
        enable_expert_parallel=True,
        steps=4,
    )
    assert report.backend == "cuda"
    assert {outcome.status for outcome in report.checks.values()} == {Status.PASSED}, report.failures


def test_a_trace_reaches_them_too(tiny_model, monkeypatch):
    monkeypatch.setitem(STEPS, "cuda", 3)
    trace = trace_model(str(tiny_model("mistral")), 8, device="cuda:0,cuda:0", tensor_parallel_size=2)
    assert (trace.backend, trace.ranks.count) == ("cuda", 2)
    assert "SUM_OUT" in summary(trace)


def test_a_killed_rank_ends_the_other_s_kernel_and_leaves_the_gpu_usable(tiny_model):
    folder = tiny_model("mistral")
    backend = open_ranks(folder, "cuda:0,cuda:0", KernelOptions(num_sms=8, deadline_seconds=40))
    (follower,) = followers_of(backend)
    with closing(backend.group):
        steps = backend.decode_batch(
            [SequenceInput(Row(0, PAGES), [5], SamplingMetadata(600))], POSITIONS - 1
        )
        next(steps)
        assert not backend.executable.launcher.done()
        follower.kill()
        with pytest.raises(DeviceError, match="rank 1 died"):
            list(steps)
        assert backend.executable.launcher.done()

    after = open_ranks(folder, "cuda:0")
    with closing(after.group):
        assert_within_tolerance(after.logits(Row(0, PAGES), TOKENS[:8]), folder, TOKENS[:8])


def listening_addresses():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("ending", ["closed", "failed"])
def test_nccl_runs_in_a_group_of_one(ending):
    """NCCL refuses two ranks on one GPU."""
    device = torch.device("cuda:0")
    with (
        process_groups_of_threads([0]) as (processes,),
        closing(ProcessRanks(processes, Opening([device], None, None))) as group,
    ):
        before = listening_addresses()
        group.connect_gpus()
        assert group._nccl
        assert all(ip_address(address.ip).is_loopback for address in listening_addresses() - before)
        for shape in [(3, 5), (401, 499)]:  # the larger goes by all-to-all
            tensor = torch.randn(shape, device=device).bfloat16().T
            assert torch.equal(group.sum(tensor), tensor)
        if ending == "failed":
            group.fail("it was told to")
            with pytest.raises(DeviceError, match="it was told to"):
                group.sum(tensor)
    assert torch.ones(3, device=device).sum().item() == 3
