"""Runs the small cases in planted/ranks.cu: what only ranks on one GPU would get away with is reported."""

import re
import shutil
from pathlib import Path

import pytest

from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.placement import place_ranks
from legato.backends.protocol import Row
from legato.checkpoint.checkpoint import open_checkpoint
from legato.errors import KernelError
from legato.model.spec import Split
from legato.plan.abi import THREADS

SOURCE = Path(__file__).parent / "planted" / "ranks.cu"
CASES = re.findall(r"^  void (\w+)\(\)", SOURCE.read_text(), re.MULTILINE)
SMS = 4

SENT = "word 0 of mailbox terms 0 from rank 1 in the inbox of rank 0"
REPORTS = {
    "post_at_gpu_scope": ("wrong scope", f"writes {SENT} with no post at Scope::RANKS"),
    "plain_store_to_an_inbox": ("wrong scope", f"writes {SENT}"),
    "signal_in_an_inbox": ("wrong scope", f"writes {SENT}"),
    "poll_at_gpu_scope": ("wrong scope", "reads word 2 .* from rank 0 in the inbox of rank 1 with no peek"),
    "post_to_another_senders_section": ("foreign memory", "from rank 0 in the inbox of rank 0, which is an"),
    "poll_across_a_link": ("foreign memory", f"reads {SENT}"),
    "post_to_another_ranks_mail": (
        "foreign memory",
        "writes word 0 of mailbox residual 0 of rank 0, but may",
    ),
    "read_of_another_ranks_kv": ("foreign memory", r"reads byte 0 of the \d+ in kv of rank 0"),
    "wait_for_a_silent_rank": ("deadlock", "from rank 0 in the inbox of rank 1 to carry tag 1, and sees 0"),
}


@pytest.fixture(scope="module")
def backend(tiny_model, tmp_path_factory):
    kernels = tmp_path_factory.mktemp("kernels")
    for folder in ("ptx", "decode"):
        (kernels / folder).mkdir()
    shutil.copy(SOURCE, kernels / "decode/kernel.cu")
    (kernels / "decode/cases.cuh").write_text("".join(f"CASE({name})\n" for name in CASES))
    checkpoint, options = open_checkpoint(tiny_model("llama-biases")), KernelOptions(SMS, kernels=kernels)
    backend = open_backend(place_ranks("emulator", Split(2)), checkpoint, 1, 64, options)
    yield backend
    backend.group.close()


def run(backend, case):
    return backend.logits(Row(0, [0]), [CASES.index(case)])[0]


@pytest.mark.parametrize("case", REPORTS)
def test_a_report_names_the_rank_its_sm_and_the_inbox(backend, case):
    kind, detail = REPORTS[case]
    with pytest.raises(KernelError, match=f"(?s)^{kind}: .*{detail}") as report:
        run(backend, case)
    report.match(rf"SM {SMS - 1} of rank 1 warp 0 lane 0 \(step 0, SUM_EMBED of layer 0")
    run(backend, "sound_exchange")


def test_each_rank_is_starved_in_turn(backend):
    backend.configure(backend.options)  # which starts the schedules anew
    warps, late = SMS * THREADS // 32, []
    for _ in range(40):
        starts = run(backend, "sound_exchange")
        first, second = starts[:warps], starts[backend.graph.spec.vocab_shard :][:warps]
        late += [0] * bool(first.min() > second.max()) + [1] * bool(second.min() > first.max())
    assert set(late) == {0, 1}
