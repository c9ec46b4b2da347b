"""A stand-in for an accelerator: torch's spare backend, PrivateUse1, with its tensors in host memory.

The tensors are ordinary ones with real values, so the library takes the branches that it takes on a GPU. They keep a
GPU's rules: they do not mix with CPU tensors, and they do not become arrays. Each operator and each wait for the device
is counted. Nothing here says anything about speed, TF32 or atomics.

Importing this changes the whole process, so the tests that use it have a process of their own. If the variable
TEST_DEVICE names a real device, nothing is changed: torch knows only one kind of accelerator at a time.
"""

import ctypes
import os
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

NAME = "standin"
REAL = os.environ.get("TEST_DEVICE")
aten = torch.ops.aten

_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The host must read the result of these, or its size, before it can go on.
_WAITING = {"_local_scalar_dense", "_unique2", "bincount", "equal", "masked_select", "nonzero", "unique_consecutive"}
_INDEXING = {"index", "_index_put_impl_"}  # these take their indices from the CPU too


@dataclass
class Activity:
    """By the operators' names."""

    operators: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


@dataclass
class _Device:
    activity: Activity = field(default_factory=Activity)
    has_float64: bool = True


_state = _Device()


@contextmanager
def watched():
    """What the device does inside the block."""
    _state.activity = Activity()
    try:
        yield _state.activity
    finally:
        _state.activity = Activity()


@contextmanager
def without_float64():
    """As Apple's MPS, which the library knows by its name in one function."""
    from raddt_layer.layer.batch import widest_float

    def widest_here(device):
        return torch.float64 if device.type == "cpu" else torch.float32

    own_code = widest_float.__code__
    widest_float.__code__, _state.has_float64 = widest_here.__code__, False
    try:
        yield
    finally:
        widest_float.__code__, _state.has_float64 = own_code, True


def _is_here(tensor):
    return tensor.device.type == NAME


def _alias(tensor, dlpack_device):
    """The tensor's own memory, labelled as another device's. DLPack has that label after the data's address."""

    def view(base, *layout):
        return aten.as_strided.default.redispatch(_AS_ON_CPU, base, *layout)

    n_stored = tensor.untyped_storage().nbytes() // tensor.itemsize
    memory = view(tensor, [n_stored], [1], 0) if n_stored else torch.empty(1, dtype=tensor.dtype, device="cpu")
    capsule = torch.utils.dlpack.to_dlpack(memory)
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    label = (ctypes.c_int32 * 2).from_address(address + ctypes.sizeof(ctypes.c_void_p))
    label[:] = dlpack_device, 0
    return view(torch._C._from_dlpack(capsule), tensor.shape, tensor.stride(), tensor.storage_offset())


def _on_host(tensor):
    if not _is_here(tensor):
        return tensor
    if tensor.numel() == 0:  # may be an `out` that the operator resizes, which it cannot do to an alias
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return _alias(tensor, _DLPACK_CPU)


def _on_device(tensor):
    if tensor.dtype == torch.float64 and not _state.has_float64:
        raise TypeError("this device has no float64")
    return _alias(tensor, _DLPACK_EXTENSION)


def _refuse_mixing(op, name, args, kwargs):
    """A CPU tensor without axes counts as a number, unless it is written to or a list of tensors meets it."""
    if name in _INDEXING and _is_here(args[0]):
        args = (args[0], *args[2:])
    strangers = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and not _is_here(t)]
    is_written = name.endswith("_") and any(tensor is args[0] for tensor in strangers)
    if is_written or any(tensor.ndim > 0 or op is aten._foreach_add_.Tensor for tensor in strangers):
        raise RuntimeError(f"Expected all tensors to be on the same device, got {NAME} and cpu in {op}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a generator of the device {NAME}, got one of the CPU in {op}")


def _count(name, args):
    if not name.startswith("empty"):
        _state.activity.operators[name] += 1
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    if name in _WAITING or any(index.dtype == torch.bool or not _is_here(index) for index in indices):
        _state.activity.waits[name] += 1


def _compute(op, *args, **kwargs):
    """Any operator: its CPU kernel runs on the same memory."""
    if op.is_view:
        return op.redispatch(_AS_ON_CPU, *args, **kwargs)
    name = op.overloadpacket.__name__
    _refuse_mixing(op, name, args, kwargs)
    _count(name, args)

    given = []

    def lend(tensor):
        given.append((_on_host(tensor), tensor))
        return given[-1][0]

    def take_back(result):
        original = next((tensor for alias, tensor in given if alias is result), None)
        if original is None:
            return _on_device(result)
        return original if original.shape == result.shape else _point_at(original, _on_device(result))

    args, kwargs = pytree.tree_map_only(torch.Tensor, lend, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    results = op.overloadpacket(*args, **kwargs)  # any overload, since a number may stand in the place of a tensor
    return pytree.tree_map_only(torch.Tensor, take_back, results)


def _point_at_storage(tensor, storage, offset=0, size=None, stride=()):
    size = [storage.nbytes() // tensor.itemsize] if size is None else size
    return aten.set_.source_Storage_storage_offset.redispatch(_AS_ON_CPU, tensor, storage, offset, size, stride)


def _point_at(tensor, other):
    return _point_at_storage(tensor, other.untyped_storage(), other.storage_offset(), other.shape, other.stride())


def _resize(tensor, size, memory_format=None):
    return tensor if tensor.shape == tuple(size) else _point_at(tensor, tensor.new_empty(size))


def _copy(source, target, non_blocking=False):
    counter = _state.activity.operators if _is_here(source) == _is_here(target) else _state.activity.waits
    counter["copy"] += 1
    _on_host(target).copy_(_on_host(source))
    return target


def _uploaded(storage):
    """torch copies whole storages with an allocator, which a backend written in Python does not have."""
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(DEVICE, copy=True).untyped_storage()


class _Backend(backend_registration._DummyBackendModule):
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    device = staticmethod(lambda index: nullcontext())


def _operators_with_a_cpu_kernel():
    def registered(key):
        return {
            name for name in torch._C._dispatch_get_registrations_for_dispatch_key(key) if name.startswith("aten::")
        }

    for full_name in registered("CPU") - registered("CompositeImplicitAutograd"):
        name = full_name.removeprefix("aten::")
        packet, _, overload = name.partition(".")
        yield name, getattr(getattr(aten, packet), overload or "default")


def _install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that `.to` keeps a module's Parameter objects

    autocast = torch.library.Library("_", "IMPL")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels = {name: partial(_compute, op) for name, op in _operators_with_a_cpu_kernel()} | {
        "_copy_from": _copy,
        "resize_": _resize,
        "set_.source_Tensor": _point_at,
        "set_.source_Storage": _point_at_storage,
        "set_.source_Storage_storage_offset": _point_at_storage,
        "_foreach_add_.Tensor": partial(_compute, aten._foreach_add_.Tensor),
        "convolution_overrideable": partial(_compute, aten.convolution.default),
    }
    operators = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        operators.impl(name, kernel, "PrivateUse1")

    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: _uploaded(self) if self.device.type == NAME else clone(self)
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, location: _uploaded(storage) if location.startswith(NAME) else None
    )
    return autocast, operators


_libraries = None if REAL else _install()  # their kernels last as long as they do
DEVICE = None if REAL else torch.device(NAME, 0)
