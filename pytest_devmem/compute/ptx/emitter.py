"""What the translation of an instruction works with: operands, memory and pauses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pytest_devmem.compute.ptx import abi
from pytest_devmem.compute.ptx.analysis import Analysis
from pytest_devmem.compute.ptx.ir import Builder, Value, constant
from pytest_devmem.compute.ptx.layout import WIDEST_ACCESS, Region
from pytest_devmem.compute.ptx.registers import THREAD, Stretch
from pytest_devmem.compute.ptx.syntax import (
    PRED,
    U32,
    U64,
    Address,
    Function,
    Negated,
    Operand,
    PtxSyntaxError,
    Real,
    Register,
    Special,
    Type,
    UnsupportedPtx,
    Variable,
)

LAUNCH = Value("ptr", "%launch")
LOCALS = Value("ptr", "%locals")
_FUEL = Value("ptr", "%fuel")
SINK = Special("_")
# The flag that `add.cc` sets and `addc` reads behaves like any other register.
CARRY = Register("carry", PRED)

_LANE_MASKS = {"eq": (1, 0), "lt": (1, -1), "le": (2, -1), "ge": (-1, 0), "gt": (-2, 0)}
_FIXED_REGISTERS = {"smid": 0, "nsmid": 1, "nwarpid": 64}
UNLIKELY = '!prof !{!"branch_weights", i32 1, i32 10000}'
_CLOCKS = ("clock", "clock64", "globaltimer", "globaltimer_lo")


class Emitter(Builder):
    """Builds the body of one kernel or device function.

    Attributes:
        uniform: The value of each register that the prologue computes.
        prologue: Code that runs once, before any thread.
        locals: A thread's local variables, and the parameters of the calls that it makes.
        resumptions: The label at which a thread goes on after each pause, in program order.
        callees: The device functions that the code calls.
        bindings: The caller's variables for the parameters of the function being inlined.
        flushed: Values that are known not to be subnormal.
        access_sizes: The sizes of the accesses whose alignment must be checked.
        line: The line of PTX being translated.
    """

    def __init__(self, analysis: Analysis, function: Function, declarations: dict[str, str]):
        super().__init__(declarations)
        self.analysis, self.function = analysis, function
        self.shared = analysis.layout.shared(function)
        self.parameters = Region(function.parameters)
        self.locals = Region(least_align=WIDEST_ACCESS)
        self.uniform: dict[Register, Value] = {}
        self.prologue: list[str] = []
        self.stretches: list[Stretch] = []
        self.resumptions: list[str] = []
        self.callees: list[Function] = []
        self.bindings: dict[Variable, Variable] = {}
        self.flushed: set[Value] = set()
        self.access_sizes: set[int] = set()
        self.line = 0
        self._launch_fields: dict[str, Value] = {}
        self._checked: set[tuple[Value, int, int]] = set()

    def invalid(self, problem: str) -> PtxSyntaxError:
        """Return an error at the current line, for the caller to raise."""
        return PtxSyntaxError(self.line, problem)

    # Stretches and pauses

    def begin(self, label: str) -> None:
        """Start a stretch of code."""
        self.stretches.append(Stretch(label))
        self.lines = self.stretches[-1].lines
        self._checked.clear()

    def end(self, ending: list[str], successors: list[str]) -> None:
        """Finish the current stretch."""
        self.stretches[-1].ending, self.stretches[-1].successors = ending, successors

    def end_with_stop(self, stretch: Stretch, wait: int, label: str) -> None:
        """Make a stretch end in a pause, at the next position in program order."""
        self.resumptions.append(label)
        stop = len(self.resumptions) << abi.WAIT_BITS | wait
        stretch.ending = [f"store i32 {stop}, ptr %stop", "br label %thread_done"]
        stretch.successors, stretch.pauses = [label], True

    def pause(self, wait: int) -> None:
        """Let other threads run. Registers survive this, but a `Value` does not."""
        if not self.function.is_kernel:
            raise UnsupportedPtx(
                "a barrier or warp operation in a function that is recursive or is called "
                f"through a pointer ({self.function.name})"
            )
        label = self.fresh()
        self.end_with_stop(self.stretches[-1], wait, label)
        self.begin(label)

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """Run the code that the body emits only if `condition` holds. It may use no registers."""
        taken, after = self.fresh(), self.fresh()
        self.lines += [f"br {condition}, label %{taken}, label %{after}, {UNLIKELY}", f"{taken}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    def either(
        self, condition: Value, first: Callable[[], Value], second: Callable[[], Value]
    ) -> Value:
        """Compute the first value if `condition` holds, or else the second, with no registers."""
        labels, after = (self.fresh(), self.fresh()), self.fresh()
        self.lines.append(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        incoming = []
        for label, compute in zip(labels, (first, second), strict=True):
            self.lines.append(f"{label}:")
            value, end = compute(), self.fresh()
            self.lines += [f"br label %{end}", f"{end}:", f"br label %{after}"]
            incoming.append(f"[{value.text}, %{end}]")
        self.lines.append(f"{after}:")
        return self.value(value.type, f"phi {value.type} {', '.join(incoming)}")

    @contextmanager
    def in_prologue(self) -> Iterator[None]:
        """Run the code that the body emits before any thread. It may read only `uniform`."""
        body, self.lines = self.lines, self.prologue
        yield
        self.lines = body

    def burn_fuel(self) -> None:
        """Count a turn of a loop, and now and then let the host check for Ctrl-C and the time."""
        left = self.binary("sub", self.load("i32", _FUEL), 1)
        self.store(left, _FUEL)
        with self.rarely(self.compare("eq", left, 0)):
            self.call("devmem_check_in", "void")
            self.store(constant("i32", abi.FUEL), _FUEL)

    def fault(self, fault: abi.Fault) -> None:
        """End the launch with an error."""
        self.call("devmem_fault", "void", constant("i32", fault))

    # The native structures

    def launch_field(self, name: str) -> Value:
        """Read a field of the launch. None of them changes while generated code runs."""
        if name not in self._launch_fields:
            offset, type_ = abi.LAUNCH[name]
            with self.in_prologue():
                self._launch_fields[name] = self.load(type_, self.offset(LAUNCH, offset))
        return self._launch_fields[name]

    def thread_field(self, name: str) -> Value:
        """Read a field of the current thread."""
        offset, type_ = abi.THREAD[name]
        return self.load(type_, self.offset(THREAD, offset))

    def set_thread_field(self, name: str, value: Value) -> None:
        """Write a field of the current thread."""
        offset, type_ = abi.THREAD[name]
        self.store(self.resize(value, type_), self.offset(THREAD, offset))

    def lane(self) -> Value:
        """Return the thread's index in its warp."""
        return self.binary("and", self.thread_field("index"), 31)

    # Operands

    def read(self, operand: Operand, type_: Type) -> Value:
        """Return an operand's value as `type_`. A wider register gives its low bits."""
        match operand:
            case Register():
                self._check_fits(operand, type_.bits)
                return self.resize(self._register(operand), type_.llvm)
            case int() if type_.llvm in ("float", "double"):
                return self.read(Real.of(operand), type_)
            case int():
                return constant(type_.llvm, bool(operand) if type_ is PRED else operand)
            case Real() if type_.bits in (32, 64):
                bits = constant(f"i{type_.bits}", operand.bits_as(type_.bits))
                return self.resize(bits, type_.llvm)
            case Negated() if type_ is PRED:
                return self.invert(self._register(operand.predicate))
            case Special() if operand != SINK:
                return self.resize(self._special(operand.name), type_.llvm)
            case Function():
                address = constant("i64", self.analysis.layout.function_address(operand))
                return self.resize(address, type_.llvm)
            case Variable():
                return self.read(Address(operand, 0), type_)
            case Address(base=Variable() as variable):
                address = self.binary("add", self._address_of(variable), operand.offset)
                return self.resize(address, type_.llvm)
        raise self.invalid(f"an operand cannot be read as .{type_.name}")

    def is_literal(self, operand: Operand) -> bool:
        """Whether a source is a number, or a register that is known to hold one."""
        if isinstance(operand, Register):
            known = self.stretches[-1].outputs.get(operand) or self.uniform.get(operand)
            return known is not None and known.is_literal
        return isinstance(operand, int | Real)

    def write(self, operand: Operand, value: Value, *, signed: bool = False) -> None:
        """Set a register. If it is wider than the value, `signed` says how the value extends."""
        if isinstance(operand, Register):
            self._check_fits(operand, value.bits)
            value = self.resize(value, operand.type.llvm, signed=signed)
            self.stretches[-1].outputs[operand] = value
        elif operand != SINK:
            raise self.invalid("a result must go to a declared register")

    def _check_fits(self, register: Register, bits: int) -> None:
        if register.type.bits < bits or (bits == 1) != (register.type is PRED):
            raise self.invalid(f"the register {register.name} has the wrong type")

    def _register(self, register: Register) -> Value:
        stretch = self.stretches[-1]
        if register in stretch.outputs:
            return stretch.outputs[register]
        if register in self.uniform:
            return self.uniform[register]
        if register not in stretch.inputs:
            stretch.inputs[register] = Value(register.type.llvm, f"%{self.fresh()}")
        return stretch.inputs[register]

    def _special(self, written: str) -> Value:
        name = written.removeprefix("%")
        if name.startswith("tid.") and name in abi.THREAD:
            return self.thread_field(name)
        if name in abi.LAUNCH and ("." in name or name == "dynamic_smem_size"):
            return self.launch_field(name)
        if name == "laneid":
            return self.lane()
        if name == "warpid":
            return self.binary("lshr", self.thread_field("index"), 5)
        if name.startswith("lanemask_") and name[9:] in _LANE_MASKS:
            shifted, addend = _LANE_MASKS[name[9:]]
            return self.binary(
                "add", self.binary("shl", constant("i32", shifted), self.lane()), addend
            )
        if name in _FIXED_REGISTERS:
            return constant("i32", _FIXED_REGISTERS[name])
        if name in _CLOCKS:
            return self.call("devmem_nanoseconds", "i64")
        raise UnsupportedPtx(f"the PTX register {written}")

    # Memory

    def pointer(self, operand: Operand, space: str | None, size: int) -> Value:
        """Return the host pointer for an access of `size` bytes at `[operand]` in a state space.

        A shared address is a 32-bit offset into the block's memory. All others are host addresses.
        """
        if not isinstance(operand, Address):
            raise self.invalid("expected an address in brackets")
        base = operand.base
        if isinstance(base, Variable):
            if base.space == "shared":
                self._check_alignment(self._address_of(base), operand.offset, size)
            return self.offset(self.variable_pointer(base), operand.offset)
        if base and base.type.bits == 32 and space != "shared":
            raise UnsupportedPtx("a 32-bit address in PTX, other than of shared memory")
        address = self.read(base or 0, U32 if space == "shared" else U64)
        self._check_alignment(self._register(base) if base else address, operand.offset, size)
        if space == "shared":
            address = self.binary("add", address, operand.offset)
            return self.offset(self.launch_field("shared"), address)
        return self.offset(self.cast("inttoptr", address, "ptr"), operand.offset)

    def _check_alignment(self, base: Value, offset: int, size: int) -> None:
        """Note an address that is no multiple of its access's size, which a card refuses."""
        if size > 1 and (base, offset % size, size) not in self._checked:
            self._checked.add((base, offset % size, size))
            self.access_sizes.add(size)
            seen = Value("ptr", f"%addresses{size}")
            address = self.binary("add", self.resize(base, "i32"), offset % size)
            self.store(self.binary("or", self.load("i32", seen), address), seen)

    def variable_pointer(self, variable: Variable) -> Value:
        """Return the host pointer to a variable."""
        variable = self.bindings.get(variable, variable)
        function = self.function
        if variable.space == "shared":
            return self.offset(self.launch_field("shared"), self._address_of(variable))
        if variable.external:
            raise UnsupportedPtx(f"the variable {variable.name}, which another module defines")
        if variable.space in ("global", "const"):
            return self.offset(self.launch_field("data"), self.analysis.layout.data.place(variable))
        if function.is_kernel and variable in function.parameters:
            return self.offset(self.launch_field("parameters"), self.parameters.place(variable))
        if variable in (passed := function.results + function.parameters):
            return Value("ptr", f"%passed{passed.index(variable)}")
        return self.offset(LOCALS, self.locals.place(variable))

    def _address_of(self, variable: Variable) -> Value:
        """Return a variable's address in its own state space."""
        if variable.space != "shared":
            return self.cast("ptrtoint", self.variable_pointer(variable), "i64")
        if variable.external:
            return self.resize(self.launch_field("dynamic_smem_start"), "i64")
        return constant("i64", self.shared.place(variable))
