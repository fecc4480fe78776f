"""Integer arithmetic and bit fields, beside Python's unbounded integers."""

import operator

import pytest
from instruction_cases import Models, check, signed, width

MODELS = Models()
model = MODELS.of
INTEGERS, WORDS, BITS = "{s,u}{16,32,64}", "{s,u}{32,64}", "b{16,32,64}"


def _clamp(value):
    return max(-(2**31), min(value, 2**31 - 1))


def _half(op, product):
    return product >> op.bits if op.has("hi") else product


def _bit_list(value, count):
    return [value >> place & 1 for place in range(count)]


def _from_bits(bits):
    return sum(bit << place for place, bit in enumerate(bits))


@model(
    f"{{add,sub,min,max}}.{INTEGERS} {{add,sub}}.sat.s32 {{and,or,xor}}.{BITS} {{and,or,xor}}.pred"
)
def binary(op, a, b):
    results = {"add": a + b, "sub": a - b, "min": min(a, b), "max": max(a, b)}
    result = (results | {"and": a & b, "or": a | b, "xor": a ^ b})[op.opcode]
    return _clamp(result) if op.has("sat") else result


@model(f"{{neg,abs}}.s{{16,32,64}} {{not,cnot}}.{BITS} not.pred")
def unary(op, a):
    return {"neg": -a, "abs": abs(a), "not": ~a, "cnot": a == 0}[op.opcode]


@model(f"mul.{{lo,hi}}.{INTEGERS}")
@model("mul.wide.{s,u}{16,32}", results="wide")
def multiply(op, a, b):
    return _half(op, a * b)


@model(f"mad.{{lo,hi}}.{INTEGERS}")
@model("mad.wide.{s,u}{16,32}", results="wide", sources="same same wide")
def multiply_add(op, a, b, c):
    return _half(op, a * b) + c


@model("mul24.{lo,hi}.{s,u}32")
def multiply_24(op, a, b):
    a, b = (signed(n, 24) if op.type == "s32" else n % 2**24 for n in (a, b))
    return a * b >> (16 if op.has("hi") else 0)


@model("mad24.{lo,hi}.{s,u}32")
def multiply_add_24(op, a, b, c):
    return multiply_24(op, a, b) + c


@model(f"{{div,rem}}.{INTEGERS}")
def divide(op, a, b):
    if b == 0:
        return -1
    quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return quotient if op.opcode == "div" else a - quotient * b


@model(f"{{div,rem}}.{INTEGERS}", results="same same", code="OP d, a, 0; OP e, a, -1;")
def divide_by_literals(op, a):
    return divide(op, a, 0), divide(op, a, -1 if op.type[0] == "s" else 2**op.bits - 1)


@model(f"sad.{INTEGERS}")
def add_difference(op, a, b, c):
    return abs(a - b) + c


def _in_chain(operands):
    """Sets the carry from the last source, and reads it back into `e`."""
    carry = "abcx"[operands]
    return f"""selp.u32 %r1, 1, 0, {carry}; add.cc.u32 %r1, %r1, -1;
        OP d, {", ".join("abc"[:operands])}; addc.u32 e, 0, 0;"""


@model(
    f"{{add,sub,addc,subc}}.cc.{WORDS} {{addc,subc}}.{WORDS}",
    results="same u32",
    sources="same same pred",
    code=_in_chain(2),
)
def chain(op, a, b, carry):
    """In a subtraction, the flag is set when nothing is borrowed."""
    a, b, takes_carry = a % 2**op.bits, b % 2**op.bits, op.opcode.endswith("c")
    if op.opcode.startswith("sub"):
        whole = a - b - takes_carry * (1 - carry)
        return whole, int(whole >= 0) if op.has("cc") else carry
    whole = a + b + takes_carry * carry
    return whole, whole >> op.bits if op.has("cc") else carry


@model(
    f"{{mad,madc}}.{{lo,hi}}.cc.{WORDS} madc.{{lo,hi}}.{WORDS}",
    results="same u32",
    sources="same same same pred",
    code=_in_chain(3),
)
def multiply_in_chain(op, a, b, c, carry):
    return chain(op, _half(op, a * b), c, carry)


@model("dp4a.{s,u}32.{s,u}32 dp2a.{lo,hi}.{s,u}32.{s,u}32", sources="u32 u32 u32")
def dot_product(op, a, b, c):
    def parts(value, bits, type_):
        fields = [value >> start & (2**bits - 1) for start in range(0, 32, bits)]
        return [signed(each, bits) if type_ == "s32" else each for each in fields]

    left = parts(a, 8 if op.opcode == "dp4a" else 16, op.results[0])
    return c + sum(map(operator.mul, left, parts(b, 8, op.type)[2 if op.has("hi") else 0 :]))


@model(f"{{shl,shr}}.{BITS} shr.{INTEGERS}", sources="same count")
def shift(op, a, distance):
    return a << min(distance, 64) if op.opcode == "shl" else a >> distance


@model("shf.{l,r}.{clamp,wrap}.b32", sources="same same count")
def funnel_shift(op, low, high, distance):
    distance = min(distance, 32) if op.has("clamp") else distance % 32
    return (high << 32 | low) << distance >> 32 if op.has("l") else (high << 32 | low) >> distance


@model("{popc,clz}.b{32,64}", results="u32")
def count_bits(op, a):
    return a.bit_count() if op.opcode == "popc" else op.bits - a.bit_length()


@model("brev.b{32,64}")
def reverse(op, a):
    return _from_bits(reversed(_bit_list(a, op.bits)))


@model(f"bfind{{,.shiftamt}}.{WORDS}", results="u32")
def find_highest(op, a):
    place = max(a, ~a).bit_length() - 1
    return op.bits - 1 - place if op.has("shiftamt") and place >= 0 else place


@model("fns.b32", sources="same u32 s32", code="and.b32 b, b, 31; rem.s32 c, c, 9; OP d, a, b, c;")
def find_nth(op, mask, start, count):
    start, nth = start % 32, abs(count) % 9
    places = range(start, 32) if count > 0 else range(start, -1, -1)
    found = [place for place in (places if nth else [start]) if mask >> place & 1]
    return found[max(nth, 1) - 1] if len(found) >= max(nth, 1) else -1


@model(f"bfe.{WORDS}", sources="same count count")
def extract_field(op, a, start, length):
    start, length = start % 256, length % 256
    bits = _bit_list(a, op.bits)[start : start + length]
    fill = op.type[0] == "s" and length > 0 and a >> (start + length - 1) & 1
    return _from_bits(bits + [fill] * op.bits)


@model("bfi.b{32,64}", sources="same same count count")
def insert_field(op, field, base, start, length):
    bits = _bit_list(base, 512)
    bits[start % 256 : start % 256 + length % 256] = _bit_list(field, length % 256)
    return _from_bits(bits[: op.bits])


@model("bmsk.{clamp,wrap}.b32", sources="count count")
def field_mask(op, start, length):
    start, length = (min(n, 32) if op.has("clamp") else n % 32 for n in (start, length))
    return (2**length - 1) << start


@model("szext.{clamp,wrap}.{s,u}32", sources="same count")
def extend(op, a, length):
    length = min(length, 32) if op.has("clamp") else length % 32
    return signed(a, length) if length and op.type == "s32" else a % 2**length


@model("lop3.b32", results="same same", code="OP d, a, b, c, 0xCA; OP e, a, b, c, 0x69;")
def truth_table(op, a, b, c):
    return a & b | ~a & c, ~(a ^ b ^ c)


@model("prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}")
def permute(op, a, b, c):
    source, n = (b << 32 | a).to_bytes(8, "little"), c % 4

    def byte(place):
        places = {"f4e": n + place, "b4e": (n - place) % 8, "rc8": n, "ecl": max(n, place)}
        places |= {"ecr": min(n, place), "rc16": n % 2 * 2 + place % 2}
        selector = places.get(op.has(*places), c >> 4 * place & 15)
        return source[selector] if selector < 8 else 255 * (source[selector - 8] > 127)

    return int.from_bytes(map(byte, range(4)), "little")


@model("cvt{,.sat}.{s,u}{8,16,32,64}.{s,u}{8,16,32,64}")
def convert(op, a):
    bits, is_signed = width(op.results[0]), op.results[0][0] == "s"
    if op.has("sat"):
        return max(-is_signed << bits - 1, min(a, 2 ** (bits - is_signed) - 1))
    return signed(a, bits) if is_signed else a % 2**bits


@pytest.mark.parametrize("name", MODELS)
def test_an_integer_instruction_agrees_with_its_model(name):
    check(MODELS[name])
