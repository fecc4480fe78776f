"""Compares PyTorch's own samples of its ops, on the emulator, with the CPU's results and gradients.

    python tools/opinfo.py [--dtype float32] [--samples 4] [--in-place] [PATTERN]

It needs PyTorch's CUDA build and `expecttest`. An op agrees if all of its samples do. The values of
ops that draw random numbers or leave memory unset are not compared, but they must be known.
"""

import argparse
import collections
import itertools
import re
import sys
import warnings

from pytest_devmem.compute.start import start_emulation
from pytest_devmem.errors import Undecided
from pytest_devmem.measure import scope

_ARBITRARY = re.compile(
    r"empty|rand|dropout|rrelu|bernoulli|multinomial|normal$|normal\.|uniform|cauchy|exponential$"
    r"|geometric|scaled_dot_product_attention|multi_head_attention|lowrank|resize|fractional"
)


def stop(doubt):
    raise Undecided(doubt.cause)


def outcome_of(torch, function, sample, device):
    """The results of one call, and the gradients of their weighted sum."""
    from torch.utils._pytree import tree_leaves, tree_map

    def moved(value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        is_device = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
        return device if is_device else value

    args, kwargs = tree_map(moved, ((sample.input, *sample.args), sample.kwargs))
    results = tree_leaves(sample.output_process_fn_grad(function(*args, **kwargs)))
    inputs = [each for each in tree_leaves(args) if getattr(each, "requires_grad", False)]
    outputs = [each.to_dense() for each in results if getattr(each, "requires_grad", False)]
    if inputs and outputs:
        weights = [torch.arange(each.numel()).cos().view(each.shape).to(each) for each in outputs]
        results += torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in results]


def compare(torch, op, dtype, options):
    """Raises if a sample differs. False if no sample runs on both devices."""
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    function = op.inplace_variant if options.in_place else op
    gradients = gradients and not options.in_place
    tolerance = 1e-3 if dtype.itemsize > 2 else 5e-2
    compared = False
    for sample in itertools.islice(op.sample_inputs("cuda", dtype, gradients), options.samples):
        try:
            expected = outcome_of(torch, function, sample, "cpu")
        except Undecided:
            raise
        except Exception:
            continue  # The CPU has no answer to compare with.
        try:
            found = outcome_of(torch, function, sample, "cuda")
        except NotImplementedError:
            continue  # A card has no such op.
        compared = True
        if not _ARBITRARY.search(op.formatted_name.replace("normal_", "normal.")):
            for pair in zip(found, expected, strict=True):
                torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance, equal_nan=True)
    return compared


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--in-place", action="store_true", help="call the in-place forms")
    options = parser.parse_args()
    start_emulation()
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    dtype, counts = getattr(torch, options.dtype), collections.Counter()
    for op in op_db:
        on_both = all(dtype in op.supported_dtypes(device) for device in ("cpu", "cuda"))
        if not (on_both and re.search(options.pattern, op.formatted_name)):
            continue
        scope.enter(current := scope.Scope())
        current.stop_at_read = stop
        try:
            counts["agree"] += compare(torch, op, dtype, options)
        except Exception as error:
            kind = "skipped" if current.doubt else "differ"
            counts[kind] += 1
            reason = " ".join(str(current.doubt.cause if current.doubt else error).split())
            print(f"{kind}: {op.formatted_name}: {reason[:200]}", flush=True)
        finally:
            scope.leave(current)
    print(f"{dict(counts)}: {counts['agree'] / counts.total():.1%} agree")
    return bool(counts["differ"])


if __name__ == "__main__":
    sys.exit(main())
