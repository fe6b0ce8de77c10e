"""A strict device that computes on the CPU. Importing this makes Accelerate choose it.

Like a GPU, it refuses an operation that mixes its tensors with the host's, and like Apple's, float64. It counts
operations, and the copies that a GPU would wait for. It knows nothing of a real device's kernels, memory or speed.
"""

import os
import traceback
from collections import Counter

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten, counts = torch.ops.aten, Counter()


class Backend(_DummyBackendModule):
    def manual_seed(self, seed):
        """Its random numbers are the host's."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin:0")
os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
COPIES = (aten.copy_.default, aten._to_copy.default)
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)  # which takes indices from the host
READS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten.masked_select.default)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128):
            raise TypeError("the stand-in device has no float64")
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        self.values_ = values
        return self

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.values_})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return compute(op, args, kwargs or {})


def would_wait():
    """A GPU waits for any copy from the host, except the kind that `to_device` makes."""
    return all(frame.f_code.co_name != "to_device" for frame, _ in traceback.walk_stack(None))


def compute(op, args, kwargs):
    leaves, structure = pytree.tree_flatten((args, kwargs))
    hosts = [x for x in leaves if isinstance(x, torch.Tensor) and not isinstance(x, OnDevice) and x.ndim]
    if hosts and op not in COPIES and not (op in INDEXING and isinstance(args[0], OnDevice)):
        raise RuntimeError(f"{op} mixes the stand-in device with a host tensor of shape {tuple(hosts[0].shape)}")
    leaving = kwargs.get("device") == torch.device("cpu") or (
        op in COPIES and not isinstance(args[0], OnDevice) and "device" not in kwargs
    )
    counts.update(operations=1, reads=leaving or op in READS, sends=not leaving and bool(hosts) and would_wait())

    plain = [
        x.values_ if isinstance(x, OnDevice) else torch.device("cpu") if isinstance(x, torch.device) else x
        for x in leaves
    ]
    plain_args, plain_kwargs = pytree.tree_unflatten(plain, structure)
    result = op(*plain_args, **plain_kwargs)
    if leaving:
        return result
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags and isinstance(result, torch.Tensor):
        return kwargs.get("out", args[0])
    result = pytree.tree_map_only(torch.Tensor, OnDevice, result)
    return return_and_correct_aliasing(op, args, kwargs, result) if torch.Tag.inplace_view in op.tags else result


# These have no tensor of the device among their arguments, or are called where torch skips __torch_dispatch__.
library = torch.library.Library("aten", "IMPL", "PrivateUse1")
for op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.copy_.default,
):
    library.impl(op, lambda *args, op=op, **kwargs: compute(op, args, kwargs))


def in_low_precision(op):
    def cast(x):
        floating = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.to(torch.get_autocast_dtype("standin")) if floating else x

    def run(*args, **kwargs):
        with torch.autocast("standin", enabled=False):
            return op(*map(cast, args), **kwargs)

    return run


# Mixed precision: products are in the low one, and all else is left alone.
autocast, others = (torch.library.Library(name, "IMPL", "AutocastPrivateUse1") for name in ("aten", "_"))
others.fallback(torch.library.fallthrough_kernel)
for op in (aten.linear, aten.conv2d, aten.matmul, aten.scaled_dot_product_attention):
    autocast.impl(op.default, in_low_precision(op.default))
