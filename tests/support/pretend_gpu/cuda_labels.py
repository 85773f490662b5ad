"""Labels CPU tensors as `cuda`, and raises where a real GPU would refuse to mix devices.

The label is kept on the storage, so that views and parameters share it. No CUDA code runs.
"""

import functools

import cuda_products
import nccl
import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

aten = torch.ops.aten
# EITHER is for what torch's C++ makes "on the device of" another tensor, since C++ sees no labels.
HOST, GPU, EITHER = "cpu", "cuda", "either"
_COPIES = {aten.copy_, aten._foreach_copy_, aten.set_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_LIKES = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
_NEWS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
_real_device, _real_to, _real_type = Tensor.device.__get__, Tensor.to, Tensor.type


def _local(tensor):
    """A DTensor, or a collective's result that is still awaited, has its storage in a plain tensor."""
    while is_traceable_wrapper_subclass(tensor):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def label_of(tensor):
    return getattr(_local(tensor).untyped_storage(), "label", HOST)


def _labelled(tensor, label):
    if isinstance(tensor, Tensor) and not tensor.is_meta:
        _local(tensor).untyped_storage().label = label
    return tensor


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class Propagate(TorchDispatchMode):
    """Sees every operator, those of the backward pass and of torch.distributed too."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        inputs = list(_tensors([*args, *(kwargs or {}).values()]))
        if any(map(is_traceable_wrapper_subclass, inputs)):
            return NotImplemented  # the subclass calls operators on its plain tensors, and those come here
        if operator.namespace == "c10d":
            nccl.check_message(operator, args, inputs, set(map(label_of, inputs)))
            return operator(*args, **kwargs or {})
        label = _label_of_result(operator, args, inputs)
        if kwargs and kwargs.get("device") and kwargs["device"].type == "cuda":  # from torch's C++
            kwargs, label = {**kwargs, "device": torch.device("cpu")}, GPU
        elif label == GPU:
            args = cuda_products.as_multiplied(operator, args)
        result = operator(*args, **kwargs or {})
        for output in _tensors([result]):
            shared = any(output.untyped_storage() is each.untyped_storage() for each in inputs)
            if not shared or label_of(output) == EITHER:
                _labelled(output, label)
        return result


def _label_of_result(operator, args, inputs):
    labels = {label_of(tensor) for tensor in inputs if not tensor.is_meta}
    if GPU not in labels:
        return EITHER if EITHER in labels or not inputs else HOST
    if operator.overloadpacket in _INDEXING:  # the indices of a GPU tensor may be on the host
        on_host = label_of(args[0]) == HOST or any(map(_is_host_data, _tensors(args[2:])))
    else:
        on_host = operator.overloadpacket not in _COPIES and any(map(_is_host_data, inputs))
    if on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda and cpu")
    return GPU


def _is_host_data(tensor):
    return tensor.ndim > 0 and label_of(tensor) == HOST  # a scalar on the host mixes with anything


def _label_for(device):
    device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    if device.type == "cuda" and device.index not in (None, torch.cuda.current_device()):
        raise RuntimeError(f"A tensor was put on {device}, which is another rank's GPU")
    return GPU if device.type == "cuda" else HOST


def _making_labelled(make, follows_first_argument=False):
    @functools.wraps(make)
    def labelling(*args, **kwargs):
        if kwargs.get("device") is not None:
            label = _label_for(kwargs["device"])
            kwargs["device"] = "cpu" if label == GPU else kwargs["device"]
        elif follows_first_argument or make.__name__ in ("as_tensor", "asarray", "tensor"):
            label = label_of(args[0]) if args and isinstance(args[0], Tensor) else HOST
        else:
            label = HOST
        made = make(*args, **kwargs)
        if args and made is args[0]:
            return _to(made, label) if label != EITHER else made
        return _labelled(made, label)

    return labelling


def _to(tensor, *args, copy=False, **kwargs):
    target = kwargs.pop("device", None)
    if args and isinstance(args[0], Tensor):
        target, args = args[0].device, (args[0].dtype, *args[1:])
    elif args and not isinstance(args[0], torch.dtype):
        target, args = args[0], args[1:]
    label = label_of(tensor) if target is None else _label_for(target)
    real_target = _real_device(tensor) if target is None else "cpu" if label == GPU else target
    moves = label != label_of(tensor)
    return _labelled(_real_to(tensor, real_target, *args, copy=copy or moves, **kwargs), label)


def _is_cuda(tensor):
    return not tensor.is_meta and label_of(tensor) != HOST


def _device(tensor):
    if hasattr(tensor, "local_shards"):  # a checkpoint's ShardedTensor, which has no storage of its own
        return tensor.local_shards()[0].tensor.device
    return torch.device("cuda", torch.cuda.current_device()) if _is_cuda(tensor) else _real_device(tensor)


def _type(tensor, *args, **kwargs):
    answer = _real_type(tensor, *args, **kwargs)
    return answer.replace("torch.", "torch.cuda.") if isinstance(answer, str) and _is_cuda(tensor) else answer


def _numpy(tensor, _real=Tensor.numpy, *, force=False):
    if _is_cuda(tensor) and not force:
        raise TypeError("can't convert cuda device type tensor to numpy")
    return _real(tensor, force=force)


@functools.cache
def install():
    factories = {make.__name__ for make in _device_constructors()} & set(vars(torch))
    for name in (*factories, "from_file", *_LIKES):
        setattr(torch, name, _making_labelled(getattr(torch, name), name in _LIKES))
    for name in _NEWS:
        setattr(Tensor, name, _making_labelled(getattr(Tensor, name), True))
    Tensor.to, Tensor.type, Tensor.numpy = _to, _type, _numpy
    Tensor.cuda = lambda tensor, *_args, **_kwargs: _to(tensor, "cuda")
    Tensor.cpu = lambda tensor: _to(tensor, "cpu")
    Tensor.device, Tensor.is_cuda = property(_device), property(_is_cuda)
    Propagate().__enter__()
