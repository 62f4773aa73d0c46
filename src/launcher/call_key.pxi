# Telling quickly whether a call of a `tilelang.jit` function needs the same kernel as an earlier one.

cdef object TorchDType = torch.dtype


def call_key(tuple args, dict kwargs, tuple names, frozenset run_time, bint takes_tensors):
    """A key that is equal for calls that need the same kernel, or None if an argument is of no simple type.

    `names` are the function's parameters. The numbers passed for those in `run_time` do not count.
    """
    cdef list key = [len(args)]
    cdef int i
    if len(args) > len(names):
        return None
    for i in range(len(args)):
        if not add_to_key(key, args[i], names[i] in run_time, takes_tensors):
            return None
    for name, value in kwargs.items():
        key.append(name)
        if not add_to_key(key, value, name in run_time, takes_tensors):
            return None
    return tuple(key)


cdef bint add_to_key(list key, object value, bint is_run_time, bint takes_tensors) except -1:
    cdef DLTensor tensor
    cdef int64_t words[34]
    cdef type kind = type(value)
    if kind is int or kind is float or kind is bool:
        key.append(kind if is_run_time else (kind, value.hex() if kind is float else value))
    elif value is None or isinstance(value, str) or kind is TorchDType:
        key.append((kind, value))
    elif takes_tensors and isinstance(value, Tensor):
        try:
            torch_api.describe(<void*>value, &tensor)
        except Exception:
            return False
        if tensor.ndim > 16:
            return False
        words[0], words[1] = tensor.code << 24 | tensor.bits << 16 | tensor.lanes, tensor.device_type
        memcpy(words + 2, tensor.shape, 8 * tensor.ndim)
        memcpy(words + 2 + tensor.ndim, tensor.strides, 8 * tensor.ndim)
        key.append((<char*>words)[:16 + 16 * tensor.ndim])
    else:
        return False
    return True
