"""Parses a PTX module by recursive descent.

The parser knows the shape of an instruction but no opcode, so a module parses even if it uses
instructions that the emulator does not serve.
"""

import math

from pytest_devmem.compute.ptx.declarations import (
    Names,
    labels_by_scope,
    parse_registers,
    parse_variables,
)
from pytest_devmem.compute.ptx.syntax import (
    SPACES,
    Address,
    Function,
    Instruction,
    Label,
    Negated,
    Operand,
    ParsedModule,
    Register,
    Special,
    UnsupportedPtx,
    Variable,
    Vector,
)
from pytest_devmem.compute.ptx.tokens import Cursor, tokenize

_SPACES = {f".{space}" for space in SPACES}
_LINKAGES = (".visible", ".extern", ".weak", ".common")
_TUNING_HINTS = (".minnctapersm", ".maxnctapersm", ".maxnreg")
_DEEPEST_SCOPE = 100


def parse(text: str) -> ParsedModule:
    """Parse a module.

    Raises:
        PtxSyntaxError: The text is not PTX.
        UnsupportedPtx: It has a kind of declaration that the emulator does not serve.
    """
    return _Parser(text).module()


class _Parser:
    def __init__(self, text: str) -> None:
        self.cursor = Cursor(tokenize(text.rstrip("\0")))
        self.labels = labels_by_scope(self.cursor.tokens)
        self.names = Names()
        self.program = ParsedModule()

    def module(self) -> ParsedModule:
        cursor = self.cursor
        cursor.expect(".version")
        cursor.number()
        while cursor.next.kind != "end":
            if cursor.accept(".target"):
                cursor.word()
                while cursor.accept(","):
                    cursor.word()
            elif cursor.accept(".address_size"):
                if cursor.count() != 64:
                    raise UnsupportedPtx("PTX with 32-bit addresses")
            elif cursor.accept(".section"):
                cursor.skip_past("}")
            elif not self._skip_annotation():
                self._definition()
        return self.program

    def _skip_annotation(self) -> bool:
        """Skip line numbers for debuggers, and hints for optimizers."""
        if self.cursor.next.text in (".file", ".loc"):
            self.cursor.skip_line()
        elif self.cursor.accept(".pragma"):
            self.cursor.skip_past(";")
        else:
            return False
        return True

    def _definition(self) -> None:
        cursor = self.cursor
        linkage = cursor.take().text if cursor.next.text in _LINKAGES else None
        if cursor.next.text in (".entry", ".func"):
            self._function()
        elif cursor.next.text in _SPACES:
            self._variables(external=linkage == ".extern")
        elif cursor.next.text == ".alias":
            raise UnsupportedPtx("the PTX directive .alias")
        else:
            raise cursor.expected("a function or a variable")

    def _variables(self, *, external: bool = False) -> None:
        for variable in parse_variables(self.cursor, self.names, several=True):
            variable.external = external
            self.program.variables.append(variable)
        self.cursor.expect(";")

    def _function(self) -> None:
        cursor, module_names = self.cursor, self.names
        is_kernel = cursor.take().text == ".entry"
        self.names = Names(module_names)
        results = [] if is_kernel else self._parameters()
        name = cursor.word()
        # Calls that came after an earlier declaration already refer to its object.
        function = module_names.symbols.get(name)
        if not isinstance(function, Function):
            function = module_names.symbols[name] = Function(name, is_kernel)
            self.program.functions.append(function)
        parameters = self._parameters()
        self._function_directives(function)
        if function.body is None:
            function.parameters, function.results = parameters, results
        if not cursor.accept(";"):
            if function.body is not None:
                raise cursor.error(f"{name} is defined twice")
            function.body = []
            self._scope(function.body, depth=0)
        self.names = module_names

    def _parameters(self) -> list[Variable]:
        cursor = self.cursor
        parameters: list[Variable] = []
        if cursor.accept("("):
            while not cursor.accept(")"):
                if parameters:
                    cursor.expect(",")
                if cursor.next.text == ".reg":
                    raise UnsupportedPtx("a PTX function that takes registers as parameters")
                if cursor.next.text != ".param":
                    raise cursor.expected("'.param'")
                parameters += parse_variables(cursor, self.names, several=False)
        return parameters

    def _function_directives(self, function: Function) -> None:
        cursor = self.cursor
        while cursor.next.kind == "directive":
            if cursor.accept(".maxntid") or cursor.accept(".reqntid"):
                shape = [cursor.count()]
                while cursor.accept(","):
                    shape.append(cursor.count())
                function.max_threads = math.prod(shape)
            elif cursor.next.text in _TUNING_HINTS:
                cursor.take()
                cursor.count()
            elif not (cursor.accept(".noreturn") or self._skip_annotation()):
                raise UnsupportedPtx(f"the PTX directive {cursor.next.text}")

    def _scope(self, body: list[Instruction | Label], depth: int) -> None:
        cursor, outer = self.cursor, self.names
        if depth > _DEEPEST_SCOPE:
            raise cursor.error("scopes are nested too deeply")
        self.names = Names(outer)
        for label in self.labels.get(cursor.index, ()):
            if self.names.symbols.setdefault(label.name, label) is not label:
                raise cursor.error(f"the label {label.name} is defined twice")
        cursor.expect("{")
        while not cursor.accept("}"):
            if cursor.next.text == "{":
                self._scope(body, depth + 1)
            elif cursor.next.kind == "directive":
                self._local_directive()
            elif cursor.next.kind == "word" and cursor.tokens[cursor.index + 1].text == ":":
                body.append(self._label_definition())
            else:
                body.append(self._instruction())
        self.names = outer

    def _local_directive(self) -> None:
        cursor = self.cursor
        if cursor.accept(".reg"):
            parse_registers(cursor, self.names)
            cursor.expect(";")
        elif cursor.next.text in _SPACES:
            self._variables()
        elif not self._skip_annotation():
            raise cursor.expected("a declaration or an instruction")

    def _label_definition(self) -> Label:
        cursor = self.cursor
        label = self._label()
        cursor.expect(":")
        if cursor.accept(".branchtargets"):
            label.targets.append(self._label())
            while cursor.accept(","):
                label.targets.append(self._label())
            cursor.expect(";")
        elif cursor.accept(".callprototype") or cursor.accept(".calltargets"):
            cursor.skip_past(";")
        return label

    def _label(self) -> Label:
        name = self.cursor.word()
        label = self.names.find(name)
        if not isinstance(label, Label):
            raise self.cursor.error(f"{name} is not a label")
        return label

    def _instruction(self) -> Instruction:
        cursor = self.cursor
        line = cursor.next.line
        guard = self._predicate() if cursor.accept("@") else None
        if cursor.next.kind != "word":
            raise cursor.expected("an instruction")
        name = cursor.take().text
        # Inline assembly may put spaces between an instruction's suffixes.
        while cursor.next.kind == "directive":
            name += cursor.take().text
        operands: list[Operand] = []
        while not cursor.accept(";"):
            if operands and not cursor.accept(","):
                raise cursor.expected("',' or ';'")
            operands.append(self._operand())
        return Instruction(name, tuple(operands), guard, line)

    def _predicate(self) -> Register | Negated:
        negated = self.cursor.accept("!")
        name = self.cursor.word()
        register = self.names.find(name)
        if not isinstance(register, Register) or register.type.name != "pred":
            raise self.cursor.error(f"{name} is not a predicate")
        return Negated(register) if negated else register

    def _operand(self) -> Operand:
        cursor = self.cursor
        if cursor.accept("["):
            return self._address()
        operand: Operand
        if cursor.accept("{"):
            operand = self._list("}")
        elif cursor.accept("("):
            operand = self._list(")")
        else:
            operand = self._scalar()
        if cursor.accept("|"):
            return Vector((operand, self._scalar()))
        if isinstance(operand, Variable) and cursor.accept("+"):
            return Address(operand, cursor.integer())
        return operand

    def _list(self, closing: str) -> Vector:
        items: list[Operand] = []
        while not self.cursor.accept(closing):
            if items:
                self.cursor.expect(",")
            items.append(self._scalar())
        return Vector(tuple(items))

    def _address(self) -> Address:
        cursor = self.cursor
        base = self._scalar()
        offset = cursor.integer() if cursor.accept("+") or cursor.next.text == "-" else 0
        # Texture and surface instructions go on with coordinates. None of them is served.
        if cursor.accept(","):
            cursor.skip_past("]")
        else:
            cursor.expect("]")
        if isinstance(base, int):
            return Address(None, base + offset)
        if not isinstance(base, Register | Variable):
            raise cursor.error("an address starts with a register, a variable or an integer")
        return Address(base, offset)

    def _scalar(self) -> Operand:
        cursor = self.cursor
        if cursor.next.text == "!":
            return self._predicate()
        if cursor.next.kind == "number" or cursor.next.text == "-":
            return cursor.number()
        if cursor.next.kind != "word":
            raise cursor.expected("an operand")
        name = cursor.take().text
        if symbol := self.names.find(name):
            return symbol
        if name == "WARP_SZ":
            return 32
        # A dot also appears in the byte selectors of video instructions, as in `a.b0`.
        if name == "_" or name[0] == "%" or "." in name:
            return Special(name)
        raise cursor.error(f"{name} is not declared")
