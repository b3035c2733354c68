"""Prints what HTTP adds to one stream, over a scripted backend that makes a token every 800 µs.

PYTHONPATH=src:tests python -m server.overhead
"""

import asyncio
import http.client
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

ROUNDS, TOKENS, STEP_SECONDS = 40, 250, 800e-6
MESSAGES = [{"role": "user", "content": "Hello"}]


def latencies(start, times):
    return times[0] - start, (times[-1] - times[0]) / (len(times) - 1)


def over_http(port):
    body = json.dumps({"messages": MESSAGES, "max_tokens": TOKENS, "stream": True}).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body)
        times = [time.perf_counter() for line in connection.getresponse() if line.startswith(b"data: {")]
    return latencies(start, times)


async def in_process(llm, params):
    start = time.perf_counter()
    times = [time.perf_counter() async for _ in llm.submit(llm.chat_request(MESSAGES, params))]
    return latencies(start, times[:TOKENS])


def main(folder):
    # Imported here, so that the client's process does without torch.
    from server.harness import serve_in_thread
    from server.puppet import puppet_llm, write_toy

    from legato import SamplingParams

    llm, puppet = puppet_llm(write_toy(folder))
    puppet.step_seconds = STEP_SECONDS
    with (
        serve_in_thread(llm) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        ways = {
            "in process": lambda: asyncio.run(in_process(llm, SamplingParams(max_tokens=TOKENS))),
            "over HTTP": lambda: client.submit(over_http, server.port).result(),
        }
        rounds = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, run in ways.items():
                before = time.process_time()
                rounds[name].append((*run(), (time.process_time() - before) / TOKENS))
    for name, results in rounds.items():
        firsts, paces, cpu = zip(*results, strict=True)
        print(
            f"{name}: first token {median(firsts) * 1e3:.2f} ms (best {min(firsts) * 1e3:.2f}), "
            f"then {median(paces) * 1e6:.1f} µs a token, with {median(cpu) * 1e6:.0f} µs of CPU"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
