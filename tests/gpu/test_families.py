"""`verify` passes on the newer families at their real widths with a few layers of each kind."""

import json
from pathlib import Path

import pytest
from tiny_models import write_config

from legato.checkpoint.checkpoint import open_checkpoint
from legato.oracle.table import print_report
from legato.oracle.verify import verify
from legato.plan.layout import WeightLayout

pytestmark = pytest.mark.gpu

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
_BOTH_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
FEW_LAYERS = {
    **dict.fromkeys(("Qwen3.5-0.8B", "Qwen3.6-27B", "Qwen3.6-35B-A3B"), _HYBRID),
    **dict.fromkeys(("gemma-4-26B-A4B", "gpt-oss-20b"), _BOTH_KINDS),
    "gemma-4-E4B": {
        "num_hidden_layers": 4,
        "layer_types": _BOTH_KINDS["layer_types"] * 2,
        "num_kv_shared_layers": 2,
    },
}
FOUR_BIT = {"gpt-oss-20b": "mxfp4", "Qwen3.6-27B": "int4", "gemma-4-26B-A4B": "nvfp4"}


@pytest.mark.parametrize("shape", FEW_LAYERS)
def test_real_widths(tmp_path, room, one_width, shape):
    config = json.loads((SHAPES / shape / "config.json").read_text())
    config.get("text_config", config).update(FEW_LAYERS[shape])
    room(2 * WeightLayout(open_checkpoint(write_config(config, tmp_path), "dummy").graph).nbytes)
    report = verify(
        tmp_path, device="cuda:0", load_format="dummy", quantization=FOUR_BIT.get(shape, "lossless")
    )
    print_report(report)
    assert (report.backend, report.failures) == ("cuda", {})
