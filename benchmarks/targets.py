"""Hold the reports of `run_all.py --part four-bit --part fp8-kv` to their targets, which are an H100's."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MICROSECONDS = {  # a token at batch 1: by a report's name, and then by format and position
    "Qwen3-8B-four-bit": {("int4", 32): 1700, ("nvfp4", 32): 1850},
    "Qwen3.6-27B-four-bit": {("int4", 32): 5300},
    "Llama-3.1-70B-four-bit": {("int4", 32): 12_700},
    "Qwen3-30B-A3B-four-bit": {("int4", 32): 1350},
    "gpt-oss-20b-four-bit": {("mxfp4", 32): 1400},
    "gpt-oss-120b-four-bit": {("mxfp4", 32): 2000},
    "Qwen3-8B-fp8-kv": {("lossless", 32_000): 4600},
}
WITH_RATIOS = "Qwen3-8B-four-bit"
BATCH, BATCH_RATIO = 8, 1.2  # of a step of so many sequences in int4 to a step of one


class Row(NamedTuple):
    case: str
    target: float
    measured: float | None = None
    ceiling: float | None = None
    peer: float | None = None


def rows(name: str, report: dict) -> Iterator[Row]:
    """A case that failed or was not run still has its row."""
    formats = {
        own["weights"]["quantization"]: own for own in (report, *report.get("other_formats", ())) if own
    }
    for (quantization, position), target in MICROSECONDS[name].items():
        case, seconds = f"{quantization}: µs a token at {position:,}", ()
        if step := by("position", formats.get(quantization), "decode").get(position):
            peer = report["decode"][0]["per_token"].get("int4", {}).get("median")
            seconds = step["per_token"]["legato"]["median"], step["ceiling_seconds"], peer
        yield Row(case, target, *(each and each * 1e6 for each in seconds))
    if name == WITH_RATIOS:
        batch = by("sequences", formats.get("int4"), "batches").get(BATCH, {})
        yield Row(f"int4: a step of {BATCH}, in steps of one", BATCH_RATIO, batch.get("ratio"))
        int4, lossless = (first_tokens(formats.get(each)) for each in ("int4", "lossless"))
        for tokens in sorted({32, *int4, *lossless}):
            ratio = int4[tokens] / lossless[tokens] if tokens in int4 and tokens in lossless else None
            yield Row(f"int4 over lossless: first token after {tokens:,}", 1, ratio)


def by(key: str, report: dict | None, part: str) -> dict[int, dict]:
    return {case[key]: case for case in report[part]} if report else {}


def first_tokens(report: dict | None) -> dict[int, float]:
    waits = {tokens: first["wait"] for tokens, first in by("prompt_tokens", report, "first_token").items()}
    return {tokens: wait["legato"]["median"] for tokens, wait in waits.items() if "legato" in wait}


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{3 if value < 100 else 0}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where run_all.py wrote them")
    folder = parser.parse_args().folder
    paths = {name: folder / f"{name}.json" for name in MICROSECONDS}
    if not any(path.exists() for path in paths.values()):
        parser.error(f"{folder} has no report that has a target")
    print("| Report | Case | Target | Measured | Read ceiling | torch's int4 | Met |")
    print("|---|---|--:|--:|--:|--:|---|")
    for name, path in paths.items():
        for row in rows(name, json.loads(path.read_text()) if path.exists() else {}):
            met = "not timed" if row.measured is None else "yes" if row.measured <= row.target else "no"
            print(f"| {' | '.join((name, row.case, *map(figure, row[1:]), met))} |")


if __name__ == "__main__":
    main()
