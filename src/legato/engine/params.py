"""How a reply is sampled, and when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from legato.engine import checks


@dataclass(kw_only=True)
class SamplingParams:
    """`temperature`, `top_p`, `top_k` and `min_p`, left as None, come from generation_config.json.

    Where that file is silent too, the model's own distribution is sampled: temperature 1, no filter.
    """

    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None  # 1 is off
    top_k: int | None = None  # 0 or -1 is off
    min_p: float | None = None  # 0 is off
    seed: int | None = None  # None draws a new one for each request
    max_tokens: int | None = 16  # None runs to the end of the context
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.temperature is not None:
            self.temperature = checks.number("temperature", self.temperature, 0)
        if self.top_p is not None:
            self.top_p = checks.number("top_p", self.top_p, 0, 1)
            if self.top_p == 0:
                raise checks.must_be("top_p", "above 0", 0)
        if self.top_k is not None:
            self.top_k = checks.integer("top_k", self.top_k, -1)
        if self.min_p is not None:
            self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        if self.stop is not None:
            stop = [self.stop] if isinstance(self.stop, str) else self.stop
            if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
                raise checks.must_be("stop", "a non-empty string or a list of them", self.stop)
            self.stop = list(stop)
        if self.stop_token_ids is not None:
            self.stop_token_ids = checks.integers("stop_token_ids", self.stop_token_ids)
        if not isinstance(self.ignore_eos, bool):
            raise checks.must_be("ignore_eos", "True or False", self.ignore_eos)
