"""Mixed requests from many clients at once, of which a fifth are cancelled. Run with -s for the figures."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
import torch
from server.harness import COMPLETIONS, read_events, serve_in_process, wait_until
from tiny_models import TINY, write_config

LLAMA_1B = Path(__file__).parents[2] / "benchmarks" / "shapes" / "Llama-3.2-1B"
SAMPLING = [
    {"temperature": 0},
    {"temperature": 1, "seed": 0},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 50},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1, "min_p": 0.05, "logit_bias": {"7": 2}},
    {"temperature": 0, "repetition_penalty": 1.1, "frequency_penalty": 0.5},
    {"temperature": 0, "logprobs": 3},
    {"temperature": 1, "n": 2},
]
WARMING_SHARE = 4  # memory is first read after a quarter of the requests
MIB = 2**20


class Soak:
    def __init__(self, server, clients, longest_prompt, longest_reply):
        self._url = server.url + COMPLETIONS
        self._clients = clients
        self._longest_prompt = longest_prompt
        self._longest_reply = longest_reply
        self._random = random.Random(0)
        self.tally = Counter()

    async def run(self, count):
        plans = iter([self._plan() for _ in range(count)])

        async def client():
            async with aiohttp.ClientSession() as session:
                for body, patience in plans:
                    await (
                        self._complete(session, body)
                        if patience is None
                        else self._leave(session, body, patience)
                    )

        await asyncio.gather(*(client() for _ in range(self._clients)))

    def _plan(self):
        """A body, and the seconds after which its client leaves, if it does."""
        sampling = self._random
        length = sampling.randint(1, self._longest_prompt)
        shared = sampling.choice([0, 0, length * 3 // 4])
        body = sampling.choice(SAMPLING) | {
            "prompt": [9] * shared + sampling.choices(range(1000), k=length - shared),
            "max_tokens": sampling.randint(1, self._longest_reply),
            "stream": sampling.random() < 0.7,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        if sampling.random() < 0.2:  # its reply is so long that it cannot end first
            return body | {"max_tokens": 3000}, sampling.uniform(0, 0.3)
        return body | ({"echo": True, "logprobs": 1} if sampling.random() < 0.03 else {}), None

    async def _leave(self, session, body, patience):
        with suppress(TimeoutError):
            async with asyncio.timeout(patience), session.post(self._url, json=body) as response:
                await response.read()
                pytest.fail(f"a reply ended before its client left, with status {response.status}")
        self.tally["cancelled"] += 1

    async def _complete(self, session, body):
        async with session.post(self._url, json=body) as response:
            raw = await response.read()
        assert response.status == 200, raw
        chunks = read_events(raw) if body["stream"] else [json.loads(raw)]
        assert "error" not in chunks[-1], chunks[-1]
        for index in range(body.get("n", 1)):
            parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == index]
            assert sum(len(part["token_ids"]) for part in parts) == body["max_tokens"]
            assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]
        self.tally["complete"] += 1


def soak(server, count, device_bytes=lambda: 0, **sizes):
    """The growth in MiB of the server's memory and of the device's, once warm."""
    load, readings, start = Soak(server, **sizes), [], time.perf_counter()
    for share in (count // WARMING_SHARE, count - count // WARMING_SHARE):
        asyncio.run(load.run(share))
        wait_until(server.is_idle)  # no sequence is left, and no page
        metrics = server.metrics()
        readings.append((metrics["process_resident_memory_bytes"], device_bytes()))
    seconds = time.perf_counter() - start
    host, device = ((after - before) / MIB for before, after in zip(*readings, strict=True))
    print(
        f"\n{count} requests in {seconds:.1f} s: {dict(load.tally)}; "
        f"{metrics['generation_tokens_total'] / seconds:,.0f} tokens a second; "
        f"{metrics['prefix_cache_hits_total'] / metrics['prompt_tokens_total']:.0%} of prompt tokens cached; "
        f"{metrics['num_preemptions_total']:.0f} preemptions; "
        f"memory grew {host:.1f} MiB on the host and {device:.1f} on the device"
    )
    assert load.tally.total() == count
    assert min(metrics["finished_choices_total:cancelled"], metrics["prefix_cache_hits_total"]) > 0
    assert server.fetch("/health").status == 200
    assert "Traceback" not in server.log.read_text()
    return host, device


@pytest.mark.slow
def test_soak_on_the_cpu(tmp_path):
    options = ["--device", "cpu", "--load-format", "dummy", "--max-num-seqs", "6"]
    small_pool = ["--kv-cache-memory-bytes", str(2 * MIB)]
    with serve_in_process(
        write_config(TINY["llama"], tmp_path), *options, *small_pool, log=tmp_path / "log"
    ) as server:
        host, _ = soak(server, 200, clients=8, longest_prompt=200, longest_reply=12)
    assert host < 32


@pytest.mark.gpu
def test_soak_on_the_gpu(tmp_path):
    def device_bytes():
        free, total = torch.cuda.mem_get_info()
        return total - free

    options = ["--device", "cuda", "--load-format", "dummy", "--max-model-len", "4096"]
    small_pool = ["--kv-cache-memory-bytes", str(768 * MIB)]  # so that pages are evicted all the time
    with serve_in_process(LLAMA_1B, *options, *small_pool, log=tmp_path / "log") as server:
        host, device = soak(server, 2000, device_bytes, clients=64, longest_prompt=512, longest_reply=96)
    assert host < 128
    assert device < 256
