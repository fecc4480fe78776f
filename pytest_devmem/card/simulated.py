"""The one simulated card under every library, and the seam where an engine gives it values."""

from collections.abc import Callable
from typing import Any, Protocol, final

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.copies import Copies
from pytest_devmem.card.memory import Memory
from pytest_devmem.card.values import Values
from pytest_devmem.measure.runtime import SimulatedCards
from pytest_devmem.model.cards import Card
from pytest_devmem.model.measurement import Figure

StandIn = Callable[..., Any]
Symbol = tuple[StandIn, str]  # the stand-in for a C function, and the codes of its arguments


class Engine(Protocol):
    """Computes the values that a dry run, which is the card with no engine, leaves unknown.

    It replaces some of the adapters' stand-ins with ones that compute. Those ask the card's
    `values` whether their work is allowed, and tell it what they leave out.

    Attributes:
        limit: The user's limit on the bytes of each array that is computed, if there is one.
    """

    limit: int | None

    def make_memory(self, shared: _native.SharedCard) -> Memory:
        """Device memory that has real pages behind its addresses."""

    def start(self, card: "SimulatedCard") -> None:
        """Called once, before any library is attached to the card."""

    def function(self, library: str, name: str, dry: StandIn | None) -> StandIn | None:
        """The stand-in for a function of a Python module, given the dry run's. None has none."""

    def symbol(self, name: str, dry: Symbol | None) -> Symbol | None:
        """As `function`, for a function in C."""

    def patch(self, package: str) -> None:
        """Called once an array library, such as "torch", is imported and runs on the card."""


@final
class SimulatedCard:
    """All that a process knows of its GPUs, which are of one model. Adapters only translate.

    Work that is not captured is finished as soon as it is queued. A call that CUDA could refuse
    gives its status, which is 0 for success, and each adapter reports that in its library's way.

    Attributes:
        shared: The native part, which PyTorch reaches without the GIL. It counts memory, and has
            the limits of launches.
        streams: Streams, events and the rules of capture, which are native too.
        total: The memory that each GPU reports, even if it has no capacity to run out of.
    """

    def __init__(
        self, model: Card, cards: SimulatedCards, context: Figure, engine: Engine | None
    ) -> None:
        self.model, self.gpus, self.engine = model, cards.number, engine
        self.world_size = cards.world_size
        self.name, self.total = f"{model.name} (simulated)", cards.capacity or model.memory
        self.attributes = facts = model.attributes()
        limits = _native.LaunchLimits(
            grid=[facts[f"MaxGridDim{axis}"] for axis in "XYZ"],
            block=[facts[f"MaxBlockDim{axis}"] for axis in "XYZ"],
            threads=facts["MaxThreadsPerBlock"],
            shared_bytes=facts["MaxSharedMemoryPerBlock"],
            shared_bytes_on_request=facts["MaxSharedMemoryPerBlockOptin"],
        )
        room = _native.Room(cards.capacity or 0, (context.value, context.low, context.high or 0))
        self.shared = _native.SharedCard(self.gpus, self.total, cards.shared_at, room, limits)
        self.streams = self.shared.streams
        self.memory = engine.make_memory(self.shared) if engine else Memory(self.shared)
        self.values = Values(self.memory, engine.limit if engine else 0)
        self.copies = Copies(self.values, self.queue)
        self._numbered = model.numbered_attributes()
        self._graphs: dict[int, list[Callable[[], object]]] = {}
        if engine:
            engine.start(self)

    def function(self, library: str, name: str, dry: StandIn | None) -> StandIn | None:
        """The engine's stand-in for a function of a Python module, or else the dry run's."""
        return self.engine.function(library, name, dry) if self.engine else dry

    def symbol(self, name: str, dry: Symbol | None) -> Symbol | None:
        """The engine's stand-in for a function in C, or else the dry run's."""
        return self.engine.symbol(name, dry) if self.engine else dry

    def attribute(self, number: int) -> int:
        """An attribute by its number in cudaDeviceAttr. Raises NotSimulated if it is not known."""
        if number not in self._numbered:
            raise doubts.not_simulated(f"the device attribute {number}")
        return self._numbered[number]

    def bus_id(self, gpu: int) -> str:
        """A GPU's place on the PCI bus."""
        return f"0000:{gpu + 1:02x}:00.0"

    def queue(self, stream: int, work: Callable[[], object]) -> int:
        """Does the work now, or adds it to the graph that the stream is being captured into."""
        __tracebackhide__ = True
        if status := self.streams.admit(stream):
            return status
        if (graph := self.captured(stream)) is not None:
            graph.append(work)
        else:
            work()
        return 0

    def captured(self, stream: int) -> list[Callable[[], object]] | None:
        """The work so far of the graph that the stream is being captured into, if there is one."""
        graph = self.streams.graph_of(stream)
        return self._graphs.setdefault(graph, []) if graph else None

    def end_capture(self, stream: int) -> tuple[int, int]:
        """The status, and the handle of the graph, which is 0 if the capture failed."""
        status, graph = self.streams.end_capture(stream)
        if status:
            self.destroy_graph(graph)
        return status, 0 if status else graph

    def instantiate(self, graph: int) -> int:
        """Gives a handle to launch, which outlives the graph's own."""
        executable = _native.new_handle()
        self._graphs[executable] = self._graphs.get(graph, [])
        return executable

    def launch_graph(self, executable: int, stream: int) -> int:
        """Queues all of the graph's work."""
        __tracebackhide__ = True
        if status := self.streams.admit(stream):
            return status
        # A dry run keeps no library calls in a graph, so these could write at any point.
        self.values.drop_uploads()
        for work in self._graphs[executable]:
            self.queue(stream, work)
            self.values.drop_uploads()
        return 0

    def destroy_graph(self, graph: int) -> None:
        """Forgets a graph, or a handle from `instantiate`."""
        self._graphs.pop(graph, None)

    def read_time(self, start: int, end: int) -> int:
        """The host asks for the time between two events, which is as unknown as a value."""
        __tracebackhide__ = True
        status = self.streams.check_event_read(start) or self.streams.check_event_read(end)
        if not status:
            doubts.meet("a device time was read")
        return status
