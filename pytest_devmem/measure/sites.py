"""From the ledger's numbers to places, op names and array types; and whose code a file is."""

import ast
import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from pytest_devmem import _native
from pytest_devmem._native import Author, Category, Role
from pytest_devmem.measure.imports import source_paths
from pytest_devmem.model.locations import ArrayType, Location

CATEGORIES = tuple("kernel" if c.name == "none" else c.name for c in Category)  # by their number
_CALLERS_OF_TESTS = ("pytest_pyfunc_call", "_callTestMethod")  # in pytest and in unittest

_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex", "E": "bfloat"}
_UNSIZED = {"b": "bool", "O": "object", "M": "datetime64", "m": "timedelta64"}
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_TORCH_OPERATOR = re.compile(r"(?:torch\.ops\.\w+|aten)\.(\w+)\.\w+")  # with its overload
_root = ""


def _prefix(path: str) -> bytes:
    return (os.path.join(path, "") if os.path.isdir(path) else path).encode(errors="surrogatepass")


def add_source(path: str, role: Role, category: Category = Category.none) -> None:
    """Says what the code at `path`, a file or folder, is to a site."""
    _native.add_path_rule(_prefix(path), role, category)


def add_author(prefix: str, author: Author) -> None:
    """Says who wrote the files whose paths start so. Tooling's native memory does not count."""
    _native.add_author_rule(prefix.encode(errors="surrogatepass"), author)


def skip_packages(names: Iterable[str]) -> Callable[[], None]:
    """Blames the callers of these packages or modules, until the result is called.

    It imports none of them, and raises ValueError for one that cannot be found.
    """
    prefixes = [_prefix(path) for name in names for path in source_paths(name)]
    before = _native.exchange_skipped_paths(prefixes)

    def undo() -> None:
        _native.exchange_skipped_paths(before)

    return undo


def package_folder(name: str) -> str:
    """The folder of a package that has been imported."""
    return os.path.dirname(sys.modules[name].__file__ or "")


def role_of(file: str) -> Role:
    """What the file's code is to a site, by the rules that `add_source` has set."""
    return _native.role_of_file(file.encode(errors="surrogatepass"))


def is_user_file(file: str) -> bool:
    """True unless the file belongs to an array library or a skipped package."""
    return role_of(file) in (Role.user, Role.runner)


def is_installed(file: str) -> bool:
    """True for a file of an installed package, as against one in a checkout."""
    return "/site-packages/" in file or "/dist-packages/" in file


def is_standard_library(file: str) -> bool:
    """True for Python's own modules, whose folder may also hold `site-packages`."""
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and not is_installed(file)


def with_source(place: Location) -> Location:
    """Fills in the path to show, the source text, and whose code it is."""
    numbers = range(place.line, max(place.line, place.end_line) + 1)
    source = "".join(linecache.getline(place.file, number) for number in numbers)
    installed = is_installed(place.file) or is_standard_library(place.file)
    return place._replace(path=short_path(place.file), source=source, installed=installed)


@functools.cache
def location(site: int) -> Location:
    """The expression that one of the ledger's site numbers stands for."""
    return with_source(Location(**_native.site(site)._asdict()))


@functools.lru_cache(maxsize=4096)
def callers(chain: int) -> tuple[Location, ...]:
    """The lines of a chain, innermost first, without those that only start a thread or a test."""
    places = [location(site) for site in _native.callers(chain)]
    while places and is_standard_library(places[-1].file):
        places.pop()
    return tuple(line_at(place.file, place.line, place.function) for place in places)


def calls_tests(place: Location) -> bool:
    """True for the line of pytest or unittest that calls a test function."""
    return place.function in _CALLERS_OF_TESTS and (
        is_standard_library(place.file) or role_of(place.file) is Role.runner
    )


def here() -> Location:
    """The site that an allocation would get now."""
    return location(_native.current_site())


def users_line(frame: FrameType | None = None) -> tuple[Location, int] | None:
    """The innermost running line that the user wrote, and its number within its function.

    The search starts at `frame`, by default the caller's. It passes over the standard library,
    and gives None if it comes to the test runner first.
    """
    frame = frame or sys._getframe(1)
    while frame and (role := role_of(frame.f_code.co_filename)) is not Role.runner:
        code, line = frame.f_code, frame.f_lineno or 0
        if role is Role.user and not is_standard_library(code.co_filename):
            return line_at(code.co_filename, line, code.co_name), max(0, line - code.co_firstlineno)
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def line_at(file: str, line: int, function: str) -> Location:
    """A whole line, with its source."""
    return with_source(Location(file, line, function, line))


@functools.cache
def op_name(name: int) -> str:
    """The text of one of the ledger's op numbers, or "other" if none can be found."""
    text = _native.name_text(name)
    if not text.startswith("@"):
        return text or "other"
    # No hook saw this call, such as a C extension's, so its source has to name it.
    try:
        node = ast.parse(f"({location(int(text[1:])).expression})", mode="eval").body
    except (SyntaxError, ValueError):
        return "other"
    callee = node.func if isinstance(node, ast.Call) else None
    if callee and (operator := _TORCH_OPERATOR.fullmatch(ast.unparse(callee))):
        return operator[1]
    return str(getattr(callee, "attr", None) or getattr(callee, "id", "other"))


@functools.lru_cache(maxsize=4096)
def array_type(shape: _native.Shape | None) -> ArrayType | None:
    """The ledger's shape with NumPy's name for its dtype. None for memory that is no array."""
    if shape is None:
        return None
    kind, itemsize = chr(shape.kind), shape.itemsize
    dtype = f"{_KINDS[kind]}{8 * itemsize}" if kind in _KINDS else _UNSIZED.get(kind)
    other = f"{kind}{itemsize // 4 if kind == 'U' else itemsize}"
    return ArrayType(dtype or other, shape.dims, itemsize)


def root() -> str:
    """The folder that the paths in reports are relative to."""
    return _root or os.getcwd()


def set_root(root: str) -> None:
    """Names the folder that the paths in reports are relative to."""
    global _root
    _root = root
    for cached in (short_path, location, line_at, callers):
        cached.cache_clear()


@functools.cache
def short_path(file: str) -> str:
    """Never absolute, so that reports from two checkouts agree."""
    if not os.path.isabs(file):
        return file
    head, found, tail = file.rpartition(f"site-packages{os.sep}")
    if head and found:
        return tail
    for base in (root(), *sorted(sys.path, key=len, reverse=True)):
        if base and file.startswith(os.path.join(base, "")):
            return os.path.relpath(file, base)
    return os.path.basename(file)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a running frame's local variables."""
    variables = dict(frame.f_locals)
    if sys.version_info < (3, 13):
        frame.f_locals.clear()  # a snapshot, which would keep the arrays alive
    return variables
