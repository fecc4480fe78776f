"""Emits the blocks of one function in program order, with their branches and pauses."""

from pytest_devmem.compute.ptx import abi, lockstep
from pytest_devmem.compute.ptx.emitter import Emitter
from pytest_devmem.compute.ptx.flow import Block, Loop, walk
from pytest_devmem.compute.ptx.instructions import translate_instruction
from pytest_devmem.compute.ptx.registers import RegisterFile
from pytest_devmem.compute.ptx.syntax import PRED, U32, Instruction, Register
from pytest_devmem.compute.ptx.uniform import is_uniform, moves_literal


def emit_body(e: Emitter, flow: list[Block | Loop], pauses: lockstep.Pauses | None) -> RegisterFile:
    """Emit the stretches of a function, from the label `start` on, and place their registers."""
    return _Body(e, pauses).emit(flow)


class _Body:
    def __init__(self, emitter: Emitter, pauses: lockstep.Pauses | None) -> None:
        self._e, self._pauses = emitter, pauses
        # For the head of each loop that is being emitted and has no pause: the loop.
        self._running: dict[Block, Loop] = {}

    def emit(self, flow: list[Block | Loop]) -> RegisterFile:
        e = self._e
        e.begin("start")
        self._jump(_label(next(item for item in walk(flow) if isinstance(item, Block))))
        self._items(flow)
        return RegisterFile(e, e.stretches, e.resumptions)

    def _jump(self, label: str) -> None:
        self._e.end([f"br label %{label}"], [label])

    def _items(self, items: list[Block | Loop]) -> None:
        for item in items:
            if isinstance(item, Loop):
                self._loop(item)
            else:
                self._e.begin(_label(item))
                self._block(item)

    def _loop(self, loop: Loop) -> None:
        e, label = self._e, _label(loop.head)
        e.begin(label)
        if self._pauses and loop in self._pauses.loops:
            waiting = e.stretches[-1]
            e.begin(f"{label}_turn")
            self._block(loop.head)
            self._items(loop.rest)
            # The pause at the head is numbered after all those inside the loop. A thread that
            # starts its next turn then waits for the threads that are still in this one.
            wait = abi.Wait.POLL if lockstep.polls(loop) else abi.Wait.TURN
            e.end_with_stop(waiting, wait, f"{label}_turn")
        else:
            # Only the branches back to the head burn fuel, so a loop that runs once pays nothing.
            self._running[loop.head] = loop
            self._block(loop.head)
            self._items(loop.rest)
            e.begin(f"{label}_again")
            e.burn_fuel()
            self._jump(label)
            del self._running[loop.head]

    def _instruction(self, op: Instruction) -> None:
        e = self._e
        result = op.operands[0] if op.operands else None
        if isinstance(result, Register) and result in e.analysis.assigned_once:
            # A stepped kernel runs its prologue at every step, so only literals go there.
            is_plain = e.function.is_kernel and not self._pauses
            if moves_literal(op) or (is_plain and is_uniform(op, e.function, e.uniform)):
                with e.in_prologue():
                    translate_instruction(e, op)
                e.uniform[result] = e.stretches[-1].outputs[result]
                return
        translate_instruction(e, op)

    def _block(self, block: Block) -> None:
        e = self._e
        e.bindings = block.bindings
        for instruction in block.instructions:
            if self._pauses and (block, instruction) in self._pauses.accesses:
                e.pause(abi.Wait.TURN)
            self._instruction(instruction)
        labels = [
            f"{_label(each)}_again" if each in self._running else _label(each)
            for each in block.successors
        ]
        condition = block.condition
        if not labels:
            leaving = [f"store i32 {abi.Wait.EXIT:d}, ptr %stop"] if self._pauses else []
            e.end([*leaving, "br label %thread_done"], [])
        elif condition is None:
            self._jump(labels[0])
        elif isinstance(condition, Register) and condition.type is not PRED:
            index = e.read(condition, U32)
            with e.rarely(e.compare("uge", index, len(labels))):
                e.fault(abi.Fault.BAD_JUMP)
            cases = " ".join(f"i32 {n}, label %{label}" for n, label in enumerate(labels))
            e.end([f"switch {index}, label %{labels[0]} [{cases}]"], labels)
        else:
            e.end([f"br {e.read(condition, PRED)}, label %{labels[0]}, label %{labels[1]}"], labels)


def _label(block: Block) -> str:
    return f"block{block.number}"
