"""The functions of NumPy and CuPy whose effect on their arguments is known.

Whatever is not listed here is taken to write to its arguments, and to return them.
"""

import ast


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.Mod: "remainder",
    ast.USub: "negative",
}
SYNONYMS = {"abs": "absolute", "true_divide": "divide", "mod": "remainder", "pow": "power"}

# Ufuncs of one argument that give floating point, whatever numbers they are given.
INEXACT = _words("""
    sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh
    arcsinh arccosh arctanh""")
UNARY = INEXACT | _words("negative absolute square reciprocal floor ceil trunc rint sign fabs")
ARITHMETIC = _words("add subtract multiply maximum minimum")
BINARY = ARITHMETIC | _words("divide power remainder hypot arctan2 fmax fmin")
UFUNCS = UNARY | BINARY
PREDICATES = _words("isnan isinf isfinite logical_not")

REDUCTIONS = _words("sum prod mean std var max min amax amin any all argmax argmin")
CONSTRUCTORS = _words("zeros ones empty full eye identity arange linspace")
LIKE = _words("zeros_like ones_like empty_like full_like")

# These only read their arguments, and return new memory. The number is how many positional
# arguments they take before one that could change this, such as `out`.
NEW_ARRAY = {
    **dict.fromkeys(UNARY | PREDICATES | _words("copy flatten"), 1),
    **dict.fromkeys(BINARY | REDUCTIONS | LIKE | CONSTRUCTORS, 2),
    **dict.fromkeys(_words("array astype cumsum cumprod concatenate stack tile argsort"), 2),
    **dict.fromkeys(_words("hstack vstack matmul dot outer logical_and logical_or"), 2),
    **dict.fromkeys(_words("fft.fft fft.ifft fft.rfft fft.irfft fft.fft2 fft.ifft2"), 2),
    **dict.fromkeys(_words("where clip roll repeat full arange linspace linalg.norm"), 3),
}
# These only read their arguments, but may return them, or views of them.
CONVERSIONS = _words("asarray asanyarray ascontiguousarray asfortranarray array astype view")
MAYBE_VIEW = CONVERSIONS | _words("""
    ravel reshape transpose swapaxes moveaxis squeeze expand_dims broadcast_to atleast_1d atleast_2d
    flip real imag diagonal diff conj conjugate""")
HARMLESS_KEYWORDS = _words("axis axes keepdims dtype ddof shape fill_value n num endpoint ord")

METHODS = REDUCTIONS | _words("""
    copy flatten astype cumsum cumprod argsort dot clip repeat ravel reshape transpose swapaxes
    squeeze view diagonal fill sort round conj take nonzero get item tolist""")
METADATA = _words("shape dtype size ndim nbytes itemsize strides device")
VIEW_ATTRIBUTES = _words("T mT real imag")

# Python's own functions that keep nothing of their arguments, and those that keep the items.
CONSUMERS = _words("float int bool complex len print isinstance hasattr range str repr type")
COLLECTORS = _words("list tuple zip enumerate reversed sorted sum min max abs any all")

# Calls that can read their caller's variables by name, as numexpr and pandas do.
SEE_ALL_VARIABLES = _words("locals vars eval exec _getframe currentframe evaluate query")

# Calls that change the current device or stream until further notice.
DEVICE_SWITCHES = _words("use setDevice set_device")

# Context managers that let every exception through.
TRANSPARENT_MANAGERS = _words("errstate catch_warnings Device nullcontext")

ARRAY_MODULES = ("numpy", "cupy")
# These give the module of their arguments: CuPy's, the array API's, and scikit-learn's two.
MODULE_GETTERS = _words("get_array_module array_namespace get_namespace get_namespace_and_device")
# These keep an array only through a reference of their own, never by its bare address.
LIBRARIES = ("numpy", "cupy", "cupyx", "scipy")
