"""Where a model's parts go, and how much memory they take there."""

from dataclasses import dataclass

MIB = 2**20
USUAL_PARALLEL = 4


@dataclass(frozen=True)
class Placement:
    context: int
    # How many layers each GPU holds. They are the model's last, in order, and the output is one.
    layers: tuple[int, ...] = ()
    # The layers whose experts stay in RAM, wherever the rest of the layer is.
    cpu_experts: frozenset[int] = frozenset()
    # Requests at once. Each has a window or a recurrent state of its own.
    parallel: int = USUAL_PARALLEL


@dataclass(frozen=True)
class Buffers:
    """In bytes."""

    model: int = 0
    kv: int = 0
    compute: int = 0

    @property
    def total(self) -> int:
        return self.model + self.kv + self.compute

    def __add__(self, other: "Buffers") -> "Buffers":
        return Buffers(self.model + other.model, self.kv + other.kv, self.compute + other.compute)


@dataclass(frozen=True)
class MemoryUse:
    gpus: tuple[Buffers, ...]
    ram: Buffers

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        gpus = tuple(a + b for a, b in zip(self.gpus, other.gpus, strict=True))
        return MemoryUse(gpus, self.ram + other.ram)


@dataclass(frozen=True)
class Fit:
    """A placement as it is shown to the user."""

    placement: Placement
    total_layers: int
    gpu_names: tuple[str, ...]
    gpu_free_bytes: tuple[int, ...]
    # None if this build of llama.cpp cannot tell.
    use: MemoryUse | None
    cache_ram: int
    # The processor, its threads and the RAM.
    machine: str
    ram_free_bytes: int
    # With the memory of GPUs that share it.
    ram_needed_bytes: int

    @property
    def exceeds_ram(self) -> bool:
        return self.ram_needed_bytes > self.ram_free_bytes

    @property
    def layers_in_ram(self) -> int:
        return self.total_layers - sum(self.placement.layers)

    @property
    def is_whole(self) -> bool:
        """Whether all of it is in the fastest memory that the machine has."""
        is_split = self.gpu_names and (self.layers_in_ram or self.placement.cpu_experts)
        return not (is_split or self.exceeds_ram or self.warning)

    def lines(self) -> list[str]:
        placement = self.placement
        summary = f"Layers on the GPU: {sum(placement.layers)} of {self.total_layers}."
        if placement.cpu_experts:
            summary += f" The experts of {len(placement.cpu_experts)} layers stay in RAM."
        lines = [
            summary,
            f"Context: {placement.context} tokens. Requests at once: {placement.parallel}.",
        ]
        if self.use:
            for name, layers, free, used in zip(
                self.gpu_names, placement.layers, self.gpu_free_bytes, self.use.gpus, strict=True
            ):
                lines.append(f"{name}, {free / MIB:.0f} MiB free: {layers} layers, {_sizes(used)}.")
            lines.append(f"RAM: {_sizes(self.use.ram)}.")
        return [*lines, f"RAM for cached chats: {self.cache_ram / MIB:.0f} MiB."]

    @property
    def warning(self) -> str | None:
        uses = self.use.gpus if self.use else ()
        for name, layers, free, used in zip(
            self.gpu_names, self.placement.layers, self.gpu_free_bytes, uses, strict=False
        ):
            if layers and used.total > free:
                return (
                    f"This needs {used.total / MIB:.0f} MiB of {name}, which is more than is free. "
                    "It will fail or be very slow. Leave --gpu-layers at auto."
                )
        return None


def _sizes(buffers: Buffers) -> str:
    sizes = {"model": buffers.model, "KV": buffers.kv, "compute": buffers.compute}
    return ", ".join(f"{name} {size / MIB:.1f} MiB" for name, size in sizes.items())
