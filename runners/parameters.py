"""A model's parameters and persistent buffers as plain values, under their Hugging Face names in memory."""

from enum import StrEnum

from runners.base.records import Record


class Role(StrEnum):
    EMBEDDING = "embedding"
    ATTENTION = "attention"
    MLP = "mlp"
    ROUTER = "router"
    EXPERT = "expert"
    NORM = "norm"
    HEAD = "head"
    ADAPTER = "adapter"
    VISION = "vision"  # the tower and its projector
    OTHER = "other"


class Parameter(Record):
    shape: tuple[int, ...]
    role: Role
    layer: int | None  # the block that it lies in
    local_name: str  # its name within its block, which is the same in every layer
    tied_names: tuple[str, ...] = ()  # its other names, such as that of a tied head
    trains: bool = True
    fp32_under: tuple[str, ...] = ()  # the 16-bit dtypes under which Hugging Face keeps it in fp32
    # Other parameters whose norms count in the size that this one's error is relative to. A key bias names
    # the query and value biases, because without RoPE its own true gradient is zero.
    sized_with: tuple[str, ...] = ()
    stored_as: str | None = None  # its name in the family's checkpoints, if that differs
    # The family's own plan for tensor parallelism leaves it whole, as it does a latent down projection.
    may_stay_whole: bool = False


class ParameterSet(Record):
    """A model's parameters and buffers, in its own order. A tied tensor is listed under its first name."""

    parameters: dict[str, Parameter]
    buffers: dict[str, Parameter]
    base_prefix: str  # such as "model"; a checkpoint saved without the head omits it from its names

    def __getitem__(self, name: str) -> Parameter:
        return self.parameters[name]

    def __contains__(self, name: str) -> bool:
        return name in self.parameters

    def with_role(self, role: Role) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.role is role]

    @property
    def trained(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.trains]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    @property
    def first_names(self) -> dict[str, str]:
        """For each name that a parameter has, the one that it is listed under."""
        return {
            alias: name
            for name, parameter in self.parameters.items()
            for alias in (name, *parameter.tied_names)
        }
