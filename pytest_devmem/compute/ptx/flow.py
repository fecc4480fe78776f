"""A function's control flow: its basic blocks, its loops, and an order in which to run them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from pytest_devmem.compute.ptx.calls import Call, split_call
from pytest_devmem.compute.ptx.syntax import (
    Function,
    Instruction,
    Label,
    Negated,
    PtxSyntaxError,
    Register,
    UnsupportedPtx,
    Variable,
)

_MOST_BLOCKS = 200_000
_BRANCH_FORMS = ("bra", "bra.uni", "brx.idx", "brx.idx.uni", "ret", "ret.uni", "exit")
_BRANCHES = ("bra", "brx", "ret", "exit")


@dataclass(eq=False)
class Block:
    """Instructions that run one after another. Their guards have become branches.

    Attributes:
        bindings: In an inlined function, the caller's variable for each parameter and result.
        successors: None of them ends the function, and one is a jump.
        condition: A predicate, which picks the first successor if it is true and else the second,
            or an integer register, which is an index into the successors.
    """

    number: int
    bindings: dict[Variable, Variable]
    instructions: list[Instruction] = field(default_factory=list)
    successors: list["Block"] = field(default_factory=list)
    predecessors: list["Block"] = field(default_factory=list)
    condition: Register | Negated | None = None


@dataclass(eq=False)
class Loop:
    """Blocks that can all reach each other. A cycle that avoids `head` is an inner loop."""

    head: Block
    rest: list["Block | Loop"]
    blocks: set[Block]


def control_flow(function: Function, inline: Callable[[Function], bool]) -> list[Block | Loop]:
    """Return the reachable blocks of a function, starting with its entry.

    Every branch goes forward in this order, unless it goes to the head of a loop that it is in.
    The text of the PTX has no such order. Calls to the functions that `inline` picks are replaced
    by their bodies.
    """
    builder = _Builder(inline)
    entry = builder.block({})
    builder.add_body(function, entry, builder.exit)
    reachable = _reverse_postorder([entry], None)
    for block in reachable:
        for successor in block.successors:
            successor.predecessors.append(block)
    return _nest(reachable)


def walk(items: Iterable[Block | Loop]) -> Iterator[Block | Loop]:
    """Yield every block and loop in order. A loop comes just before its head."""
    for item in items:
        yield item
        if isinstance(item, Loop):
            yield item.head
            yield from walk(item.rest)


class _Builder:
    def __init__(self, inline: Callable[[Function], bool]) -> None:
        self._inline = inline
        self._count = 0
        self.exit = self.block({})

    def block(self, bindings: dict[Variable, Variable]) -> Block:
        self._count += 1
        if self._count > _MOST_BLOCKS:
            raise UnsupportedPtx(f"a kernel with more than {_MOST_BLOCKS:,} branches")
        return Block(self._count, bindings)

    def add_body(self, function: Function, current: Block, after: Block) -> None:
        """Add a function's blocks. They start with `current`, and `ret` goes to `after`."""
        body, bindings = function.body or [], current.bindings
        labels = {item: self.block(bindings) for item in body if isinstance(item, Label)}
        for item in body:
            if isinstance(item, Label):
                current.successors = [labels[item]]
                current = labels[item]
            elif item.guard is None:
                current = self._add(item, current, labels, after)
            else:
                guarded, following = self.block(bindings), self.block(bindings)
                current.condition, current.successors = item.guard, [guarded, following]
                self._add(item, guarded, labels, after).successors = [following]
                if item.opcode == "bra":
                    current.successors[0] = guarded.successors[0]
                current = following
        current.successors = [after]

    def _add(
        self, instruction: Instruction, current: Block, labels: dict[Label, Block], after: Block
    ) -> Block:
        """Add an instruction to `current`, and return the block that takes the next one."""
        if instruction.opcode in _BRANCHES and instruction.name not in _BRANCH_FORMS:
            raise UnsupportedPtx(f"the PTX instruction {instruction.name}")
        match instruction.opcode, instruction.operands:
            case "bra", [Label() as label] if label in labels:
                current.successors = [labels[label]]
            case "brx", [Register() as index, Label(targets=[_, *_]) as table] if (
                index.type.bits > 1
            ):
                current.condition = index
                current.successors = [labels[label] for label in table.targets]
            case "ret", []:
                current.successors = [after]
            case "exit", []:
                current.successors = [self.exit]
            case "bra" | "brx" | "ret" | "exit", _:
                raise PtxSyntaxError(instruction.line, f"wrong operands for {instruction.name}")
            case "call", _:
                call = split_call(instruction)
                if isinstance(call.target, Function) and self._inline(call.target):
                    return self._add_inlined(call, call.target, current)
                current.instructions.append(instruction)
                return current
            case _:
                current.instructions.append(instruction)
                return current
        return self.block(current.bindings)

    def _add_inlined(self, call: Call, callee: Function, current: Block) -> Block:
        # The copies of a function can share its registers: a thread is in only one at a time.
        pairs = zip(callee.parameters + callee.results, call.arguments + call.results, strict=True)
        entry = self.block({own: current.bindings.get(given, given) for own, given in pairs})
        current.successors = [entry]
        after = self.block(current.bindings)
        self.add_body(callee, entry, after)
        return after


def _reverse_postorder(roots: list[Block], within: set[Block] | None) -> list[Block]:
    order: list[Block] = []
    seen: set[Block] = set()
    stack: list[tuple[Block | None, Iterator[Block]]] = [(None, iter(roots))]
    while stack:
        block, successors = stack[-1]
        for successor in successors:
            if successor not in seen and (within is None or successor in within):
                seen.add(successor)
                stack.append((successor, iter(successor.successors)))
                break
        else:
            stack.pop()
            if block:
                order.append(block)
    return order[::-1]


def _nest(blocks: list[Block]) -> list[Block | Loop]:
    """Group blocks into loops, by Kosaraju's search for strongly connected components."""
    items: list[Block | Loop] = []
    unplaced = set(blocks)
    for head in _reverse_postorder(blocks, unplaced):
        if head not in unplaced:
            continue
        unplaced.remove(head)
        component = [head]
        for block in component:
            for predecessor in block.predecessors:
                if predecessor in unplaced:
                    unplaced.remove(predecessor)
                    component.append(predecessor)
        if len(component) > 1 or head in head.successors:
            rest = _reverse_postorder(head.successors, set(component[1:]))
            items.append(Loop(head, _nest(rest), set(component)))
        else:
            items.append(head)
    return items
