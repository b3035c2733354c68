"""legato serve."""

import asyncio
import gc
from contextlib import closing
from typing import Annotated, Literal

from typer import Option

from legato.cli import options
from legato.cli.streaming import describe, note
from legato.errors import InputError
from legato.server.listener import bind, is_loopback, url_of

_ToolCallParser = Literal["auto", "none", "hermes", "qwen3_xml", "llama3_json", "granite"]


def serve(
    model: options.Model,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="LEGATO_API_KEY", help="The bearer token that /v1 demands.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The name that clients ask for. May repeat.", show_default="MODEL")
    ] = None,
    tool_call_parser: Annotated[
        _ToolCallParser, Option(help="How the model writes tool calls; auto goes by its chat template.")
    ] = "auto",
    reasoning_parser: Annotated[
        Literal["auto", "none", "qwen3"], Option(help="How it writes its thinking; likewise.")
    ] = "auto",
    max_waiting_seqs: Annotated[
        int, Option(help="The queue's length, beyond which the answer is 429.")
    ] = 1024,
    shutdown_timeout: Annotated[
        float, Option(min=0, help="The seconds that requests get to finish after SIGTERM.")
    ] = 30,
    device: options.Device = "auto",
    max_model_len: options.MaxModelLen = None,
    load_format: options.LoadFormat = "auto",
    quantization: options.Quantization = None,
    speculative_config: options.SpeculativeConfig = None,
    spec_method: options.SpecMethod = None,
    spec_model: options.SpecModel = None,
    spec_tokens: options.SpecTokens = None,
    max_num_seqs: Annotated[int, Option(help="The most sequences that run together.")] = 64,
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The share of the device's memory to use.", show_default="by what is free")
    ] = None,
    kv_cache_memory_bytes: Annotated[
        int | None, Option(help="The size of the KV pool.", show_default="by what is free")
    ] = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the KV of earlier requests.")] = True,
    num_sms: options.NumSms = None,
    max_launch_seconds: Annotated[
        float | None, Option(help="How soon the kernel gives way to other work on the GPU.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    if api_key == "":  # most likely an unset shell variable, which must not leave the server open
        raise InputError("the API key is empty")
    speculation = options.speculation(speculative_config, spec_method, spec_model, spec_tokens)
    with bind(host, port) as listener:
        if api_key is None and not is_loopback(listener):
            note(f"legato: anyone who can reach {url_of(listener)} may use it: consider --api-key")

        from legato.engine.async_llm import AsyncLLM
        from legato.server.lifecycle import Server
        from legato.server.service import Service

        llm = AsyncLLM(
            model,
            device=device,
            max_model_len=max_model_len,
            load_format=load_format,
            quantization=quantization,
            speculative_config=speculation,
            max_num_seqs=max_num_seqs,
            max_waiting_seqs=max_waiting_seqs,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            enable_prefix_caching=enable_prefix_caching,
            num_sms=num_sms,
            max_launch_seconds=max_launch_seconds,
        )

        def on_ready() -> None:
            gc.freeze()  # or each full collection would walk all of torch, and pause every stream
            note(f"legato: serving {model} at {url_of(listener)}; {describe(llm)}")

        with closing(llm):
            service = Service(llm, served_model_name or [model], tool_call_parser, reasoning_parser)
            asyncio.run(Server(service, api_key, shutdown_timeout).serve_on(listener, on_ready))
