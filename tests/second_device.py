"""A second device on a CPU, so that code which mixes devices fails here as it would on a GPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU, SECOND = torch.device("cpu"), torch.device("meta")
_TENSOR = torch.Tensor


def _is_second(tensor):
    return hasattr(tensor.untyped_storage(), "is_second")


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, _TENSOR)]


class SecondDevice(TorchFunctionMode):
    """A tensor on SECOND is a CPU's, with a mark on its storage."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = _tensors((args, kwargs))
        second = any(map(_is_second, given))
        if func == _TENSOR.device.__get__:
            return SECOND if second else CPU
        if func in (_TENSOR.numpy, _TENSOR.__array__) and second:
            raise TypeError("NumPy cannot read a tensor on the second device")
        named = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.device)]
        if func is _TENSOR.cpu or (func is _TENSOR.to and given[1:]):
            named = [SECOND if given[1:] and _is_second(given[1]) else CPU]
        if not named:
            _check_mixing(func, args, given)
        args, kwargs = tree_map(lambda one: CPU if one is SECOND else one, (args, kwargs))
        result = func(*args, **kwargs)
        if named and given and isinstance(result, _TENSOR):
            result = result.clone() if _is_second(given[0]) != (named[0] == SECOND) else result
        if named[0] == SECOND if named else second and func is not _TENSOR.copy_:
            for tensor in _tensors(result):
                tensor.untyped_storage().is_second = True
        return result


def _check_mixing(func, args, given):
    """Torch lets a host's scalars and indices meet another device's tensors."""
    if func in (_TENSOR.__getitem__, _TENSOR.__setitem__) and _is_second(args[0]):
        given = _tensors((args[0], args[2:] if not _tensors(args[1]) else ()))
    devices = {_is_second(tensor) for tensor in given if tensor.ndim or _is_second(tensor)}
    if len(devices) > 1 and func is not _TENSOR.copy_:
        raise RuntimeError(f"{func.__name__} got tensors on two devices")
