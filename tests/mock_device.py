"""A pretend accelerator that computes on the CPU but, like a GPU, refuses to mix with it.

Importing this registers it with torch for good, so it is used in a process of its own.
"""

from functools import cache

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from scalegp._runtime import devices

_setup_privateuseone_for_python_backend("mock")
devices.KINDS.append("mock")
aten = torch.ops.aten
# These take indices or a source from the CPU on a real GPU too.
MAY_MIX = {aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


def mapped(function, value):
    """With `function` applied to each tensor. Torch's own `tree_map` takes ten times as long."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(function, one) for one in value])
    return value


@cache
def has_aliases(function):
    """Whether it writes to an argument or returns a view. The others need no slow correction."""
    schema = function._schema
    return any(part.alias_info is not None for part in (*schema.arguments, *schema.returns))


class Remote(torch.Tensor):
    # How often the host has waited for a value.
    readings = 0

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device="mock:0")
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        local = []

        def unwrapped(tensor):
            if type(tensor) is torch.Tensor and tensor.ndim:
                local.append(tensor)
            return getattr(tensor, "values_", tensor)

        plain = mapped(unwrapped, args)
        options = {name: mapped(unwrapped, value) for name, value in kwargs.items()}
        into_local = function._schema.is_mutable and type(args[0]) is torch.Tensor
        if (local or into_local) and function.overloadpacket not in MAY_MIX:
            raise RuntimeError(f"{function} mixes devices")
        if function.overloadpacket is aten.index and type(args[0]) is torch.Tensor:
            raise RuntimeError("a CPU tensor cannot take indices from the device")
        is_read = (
            function is aten._local_scalar_dense.default or function is aten.is_nonzero.default
        )
        leaves = getattr(kwargs.get("device"), "type", None) == "cpu"
        if is_read or leaves:
            cls.readings += 1
        if "device" in options:
            options["device"] = torch.device("cpu")
        result = function(*plain, **options)
        if leaves or into_local:
            return result
        if not has_aliases(function):
            return mapped(cls, result)
        return return_and_correct_aliasing(function, args, kwargs, mapped(cls, result))


def _empty(size, dtype=None, **_):
    return Remote(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, dtype=None, **_):
    return Remote(torch.empty_strided(size, stride, dtype=dtype))


def _copy(source, target, non_blocking=False):
    getattr(target, "values_", target).copy_(getattr(source, "values_", source))
    return target


def _eye(n, dtype=None, **_):
    return Remote(torch.eye(n, dtype=dtype))


_library = torch.library.Library("aten", "IMPL")
for _name, _kernel in {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "_copy_from": _copy,
    "eye": _eye,
}.items():
    _library.impl(_name, _kernel, "PrivateUse1")
