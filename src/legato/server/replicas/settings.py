"""What a deployment is told, by `legato serve` or a Ray Serve config."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, ValidationError

from legato.errors import InputError
from legato.server.http.access import Access
from legato.server.parsing.names import ReasoningParser, ToolCallParser

_Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class _AccessOptions(BaseModel):
    api_key: _Names | None = None
    allowed_origins: _Names | None = None
    allowed_hosts: _Names | None = None


class Settings(BaseModel):
    """Any other key is an argument of AsyncLLM, which checks it in the replica."""

    model_config = ConfigDict(extra="allow")

    model: str
    replicas: int = Field(default=1, ge=1)
    access: InstanceOf[Access] = Access()
    served_model_name: _Names | None = None
    tool_call_parser: ToolCallParser = "auto"
    reasoning_parser: ReasoningParser = "auto"
    max_waiting_seqs: int = Field(default=1024, ge=0)
    shutdown_timeout: float = Field(default=30, ge=0)
    device: Literal["auto", "cuda", "cpu", "emulator"] = "auto"  # Ray picks the cards, so there is no cuda:N
    tensor_parallel_size: int = Field(default=1, ge=1)

    @classmethod
    def read(cls, args: Mapping[str, Any]) -> Self:
        try:
            access = Access.read(**_AccessOptions.model_validate(args).model_dump())
            others = {name: value for name, value in args.items() if name not in _AccessOptions.model_fields}
            return cls.model_validate({"access": access} | others)
        except ValidationError as error:
            problems = (f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
            raise InputError(f"cannot deploy replicas: {'; '.join(problems)}") from None

    @property
    def gpus_per_replica(self) -> int:
        return self.tensor_parallel_size if self.device in ("auto", "cuda") else 0

    def engine_options(self) -> dict[str, Any]:
        others = {name: _typed(value) for name, value in (self.model_extra or {}).items()}
        return others | self.model_dump(include={"device", "max_waiting_seqs", "tensor_parallel_size"})


def _typed(value: Any) -> Any:
    """`serve run` hands over each `key=value` as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
