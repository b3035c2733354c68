"""One benchmark of a server that somebody else has started."""

import os

from legato import __version__
from legato.bench.batch import time_batch
from legato.bench.client import API_KEY_VARIABLE, Client
from legato.bench.clients import time_clients
from legato.bench.report import Report
from legato.bench.timing import Stopwatch
from legato.bench.workload import Prompts, Workload
from legato.errors import InputError

_COMMON_IDS = range(10, 256)  # the model is only a name here, and every vocabulary has these


def run_remote_benchmark(model: str, url: str, workload: Workload) -> Report:
    local = workload.compare, workload.serving, workload.quantizations, workload.speculation
    if any(local) or workload.first_token:
        raise InputError(
            "--compare, --serving, --quantization, --first-token and --speculation "
            "need the model in this process, "
            "so they cannot go with --url"
        )
    client, runs = Client(url, model, os.environ.get(API_KEY_VARIABLE)), workload.runs
    report = Report(model, None, "server", url, {"legato": __version__}, runs.new_tokens, runs.repeats)
    prompts = Prompts(_COMMON_IDS, seed=None)  # the server may still hold those of an earlier benchmark
    stopwatch, server = Stopwatch(report, prompts), {"server": client.run}
    stopwatch.short_prompt(server, runs)
    stopwatch.first_tokens(workload.prompts, server, runs.repeats)
    for position in workload.positions[1:]:
        with report.attempt(f"position {position:,}"):
            stopwatch.decode_at(position, server, runs)
    for sequences in workload.batches:
        with report.attempt(f"batch {sequences}"):
            report.add_batch(sequences, time_batch(client.run_batch, prompts, sequences, runs)[0])
    time_clients(client.run_batch, prompts, workload.clients, report)
    return report
