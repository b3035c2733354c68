"""legato chat."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from typer import Option

from legato.cli import options
from legato.cli.streaming import describe, note, read_reply
from legato.engine.params import SamplingParams
from legato.errors import InputError

_HELP = "/clear forgets the conversation, Ctrl-C interrupts a reply, and /exit or Ctrl-D leaves."


def chat(
    model: options.Model,
    system: Annotated[str | None, Option(help="A system message to begin with.")] = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    tensor_parallel_size: options.TensorParallelSize = 1,
    enable_expert_parallel: options.EnableExpertParallel = False,
    max_model_len: options.MaxModelLen = None,
    load_format: options.LoadFormat = "auto",
    quantization: options.Quantization = None,
    speculative_config: options.SpeculativeConfig = None,
    spec_method: options.SpecMethod = None,
    spec_model: options.SpecModel = None,
    spec_tokens: options.SpecTokens = None,
    num_sms: options.NumSms = None,
    max_launch_seconds: options.MaxLaunchSeconds = None,
    enable_prefix_caching: options.EnablePrefixCaching = True,
) -> None:
    """Talk with a model, one line a turn."""
    options.follow_under_torchrun(tensor_parallel_size)
    params = SamplingParams(
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        max_tokens=max_tokens,
    )
    speculation = options.speculation(speculative_config, spec_method, spec_model, spec_tokens)

    from legato import LLM

    llm = LLM(
        model,
        device=device,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
        max_model_len=max_model_len,
        load_format=load_format,
        quantization=quantization,
        speculative_config=speculation,
        max_num_seqs=1,  # so the pool holds one context, and leaves the rest of the memory alone
        num_sms=num_sms,
        max_launch_seconds=max_launch_seconds,
        enable_prefix_caching=enable_prefix_caching,
    )
    tokenizer = llm.get_tokenizer()
    if tokenizer is None or not tokenizer.chat_template:
        raise InputError(f"{model} has no chat template, so use `legato generate`")
    note(f"{model}, {describe(llm)}. {_HELP}")

    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    for line in _read_lines():
        if line == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            reply = read_reply(llm.stream(asked, params), show=str)
        except KeyboardInterrupt:
            note("Interrupted; that turn is forgotten.")
        except InputError as error:
            if not _typed_by_a_person():  # a script cannot react, so its later lines would make no sense
                raise
            note(f"That turn was refused: {error}. /clear starts afresh.")
        else:
            history = [*asked, {"role": "assistant", "content": reply.output.text}]
            note(str(reply))


def _typed_by_a_person() -> bool:
    return sys.stdin.isatty()


def _read_lines() -> Iterator[str]:
    """The user's non-blank lines, until /exit or the end of input."""
    on_screen = _typed_by_a_person() and sys.stdout.isatty()
    if on_screen:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives input() editing and history)
    try:
        while (line := input("> " if on_screen else "").strip()) != "/exit":
            if line:
                yield line
    except (EOFError, KeyboardInterrupt) as ending:
        if on_screen:
            print()  # the shell's prompt needs a line of its own
        if isinstance(ending, KeyboardInterrupt):
            raise
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not valid {error.encoding} text") from None
