"""Holds the high bounds of our workspace models to what cuSOLVER and cuSPARSE themselves ask for.

    python tools/workspace_bounds.py PATH/libcusolver.so.12 PATH/libcusparse.so.12

Most size queries need no card, if their handle is filled with ones. For each routine this prints how
many were answered, and the largest share of our bound that an answer took. It fails above 100%.
"""

import ctypes
import itertools
import multiprocessing
import os
import sys
from ctypes import byref, c_int64, c_size_t, c_void_p

from pytest_devmem.card.workspaces import models
from pytest_devmem.card.workspaces.cusolver import ITEM_SIZES
from pytest_devmem.card.workspaces.cusolver_queries import queries

HANDLE, POINTER = (ctypes.c_int * 100_000)(*[1] * 100_000), c_void_p(1 << 40)
SIDES = (1, 3, 16, 32, 33, 100, 129, 513, 1000, 4097, 12_000, 200_000)
KINDS = {"S": 0, "D": 1, "C": 4, "Z": 5}
# The arguments after the handle. A dot is a pointer, `real` is the type of an eigenvalue, and a
# name with a plus is an object that the function `cusolverDnCreate<name>` makes.
SOLVER = {
    "getrf": "m n . m size",
    "potrf": "0 n . n size",
    "sytrf": "n . n size",
    "geqrf": "m n . m size",
    "orgqr": "m n k . m . size",
    "ormqr": "side 0 m n k . lead . . m size",
    "gebrd": "m n size",
    "gesvd": "m n size",
    "gesvdj": "1 econ m n . m . . m . n size +GesvdjInfo",
    "gesvdjBatched": "1 m n . m . . m . n size +GesvdjInfo batch",
    "gesvdaStridedBatched": "1 n m n . m all . n . m all . n all size batch",
    "syevd": "1 0 n . n . size",
    "syevj": "1 0 n . n . size +SyevjInfo",
    "syevjBatched": "1 0 n . n . size +SyevjInfo batch",
    "gesv": "n nrhs . n . . n . n . size",
    "gels": "m n nrhs . m . m . n . size",
    "Xpotrf": "+Params 0 n kind . n kind size host",
    "Xsytrs": "0 n nrhs kind . n . kind . n size host",
    "Xgeqrf": "+Params m n kind . m kind . kind size host",
    "Xsyevd": "+Params 1 0 n kind . n real . kind size host",
    "XsyevBatched": "+Params 1 0 n kind . n real . kind size host batch",
    "Xgeev": "+Params 0 1 n kind . n complex . kind . n kind . n kind size host",
}
# Each query's arguments, and the bytes of the arrays that CuPy passes to it.
SPARSE = {
    "Xcsrsort_bufferSizeExt": ("m m nnz . . size", lambda m, nnz, n: 4 * (m + nnz)),
    "Xcoosort_bufferSizeExt": ("m m nnz . . size", lambda m, nnz, n: 8 * nnz),
    "Sgtsv2_bufferSizeExt": ("m n . . . . m size", lambda m, nnz, n: 4 * m * (3 + n)),
    "Zgtsv2_nopivot_bufferSizeExt": ("m n . . . . m size", lambda m, nnz, n: 16 * m * (3 + n)),
    "Sgtsv2StridedBatch_bufferSizeExt": ("m . . . . n m size", lambda m, nnz, n: 16 * m * n),
    "SgtsvInterleavedBatch_bufferSizeExt": ("2 m . . . . n size", lambda m, nnz, n: 16 * m * n),
    "SgpsvInterleavedBatch_bufferSizeExt": ("0 m . . . . . . n size", lambda m, nnz, n: 24 * m * n),
    "Scsrilu02_bufferSize": (
        "m nnz +MatDescr . . . +Csrilu02Info size",
        lambda m, nnz, n: 4 * m + 8 * nnz,
    ),
    "Scsrgeam2_bufferSizeExt": (
        "m m . +MatDescr nnz . . . . +MatDescr nnz . . . +MatDescr . . . size",
        lambda m, nnz, n: 12 * m + 16 * nnz,
    ),
}


def ask(library, prefix, name, arguments, values):
    """The size that a query gives, or None if it refuses these arguments."""
    size = c_size_t()

    def argument(word):
        if word.startswith("+"):
            made = c_void_p()
            getattr(library, f"{prefix}Create{word[1:]}")(byref(made))
            return made
        pointers = {".": POINTER, "size": byref(size), "host": byref(c_size_t())}
        return pointers[word] if word in pointers else c_int64(int(values.get(word, word)))

    status = getattr(library, prefix + name)(HANDLE, *map(argument, arguments.split()))
    return None if status else size.value


def solver_shares(library, query):
    arguments = SOLVER[query.routine if query.letter else query.name]
    names = {*arguments.split()}
    choices = {"m": SIDES, "n": SIDES, "k": SIDES, "nrhs": (1, 100, 5000), "batch": (1, 7, 1001)}
    choices |= {"side": (0, 1), "econ": (0, 1), "kind": KINDS.values()}
    choices = {name: each for name, each in choices.items() if name in names}
    for chosen in itertools.product(*choices.values()):
        values = dict(zip(choices, chosen, strict=True))
        m, n, kind = values.get("m", values["n"]), values["n"], values.get("kind", 0)
        if values.get("k", 0) > min(m, n):
            continue
        extra = {"lead": max(m, n), "all": m * n, "real": kind % 4, "complex": kind | 4}
        found = ask(library, "cusolverDn", f"{query.name}_bufferSize", arguments, values | extra)
        if found is not None and not (query.in_items and found >= 2**31):
            seen = {name: values[name] for name in query.arguments.split() if name in values}
            size = found * ITEM_SIZES[query.letter] if query.in_items else found
            yield size / (query.answer(seen)[0].high or float("inf")), values


def sparse_shares(library, name):
    arguments, operands = SPARSE[name]
    for m, row, n in itertools.product((3, 600, 10**4, 10**6, 10**7), (1, 3, 100), (1, 8, 100)):
        values = {"m": m, "nnz": m * row, "n": n}
        if (found := ask(library, "cusparse", name, arguments, values)) is not None:
            yield found / models.cusparse(operands(**values)).high, values


def report(name, shares):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The libraries explain each refusal there.
    found = list(shares)
    share, values = max(found, key=lambda each: each[0], default=(0, ""))
    print(f"{name:<38}{len(found):>6} answers{share:>8.0%}  {values}", flush=True)
    sys.exit(share > 1)


def main(solver_path, sparse_path):
    sparse, solver = ctypes.CDLL(sparse_path), ctypes.CDLL(solver_path)
    work = {
        query.name: solver_shares(solver, query)
        for query in queries()
        if hasattr(solver, f"cusolverDn{query.name}_bufferSize")
    }
    work |= {name: sparse_shares(sparse, name) for name in SPARSE}
    statuses = []
    for name, shares in work.items():  # A query that does need its handle may crash.
        process = multiprocessing.get_context("fork").Process(target=report, args=(name, shares))
        process.start()
        process.join()
        statuses.append(process.exitcode)
        if process.exitcode < 0:
            print(f"{name:<38}needs a card")
    return 1 in statuses


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
