# Bases of kernels and jit functions. A call reaches the launcher without a Python frame, which would add a tenth.
#
# torch.compile traces only Python, so each subclass also has a `__call__` there that does the same.

from cpython.object cimport PyTypeObject

cdef extern from *:
    """
    static void take_calls_of(PyObject* kind, PyObject* base) {
        ((PyTypeObject*)kind)->tp_call = ((PyTypeObject*)base)->tp_call;
    }
    """
    void take_calls_of(object, object)
    bint is_subtype "PyType_IsSubtype" (PyTypeObject*, PyTypeObject*)

cdef dict compiler_state = vars(torch.compiler)
cdef object TorchParameter = torch.nn.Parameter


cdef inline bint may_be_traced(tuple values) except -1:
    """Torch 2.11 sets no flag while it traces a backward. Its tensors are of subclasses then."""
    if compiler_state.get("_is_compiling_flag"):
        return True
    for value in values:
        kind = type(value)
        if kind is not Tensor and kind is not TorchParameter and is_subtype(<PyTypeObject*>kind, <PyTypeObject*>Tensor):
            return True
    return False


def call_natively(type kind, type base):
    """Let Python's calls of an instance go to `base`, while `kind.__call__` stays what it is."""
    assert issubclass(kind, base) and base in (NativeKernel, NativeFunction)
    take_calls_of(kind, base)


cdef class NativeKernel:
    cdef public object _launcher

    def __call__(self, *args):
        if type(self._launcher) is not Launcher or may_be_traced(args):
            return type(self).__call__(self, *args)
        return (<Launcher>self._launcher).call(args)


cdef class NativeFunction:
    cdef public Calls _calls

    def __call__(self, /, *args, **kwargs):
        if self._calls is None or may_be_traced((*args, *kwargs.values()) if kwargs else args):
            return type(self).__call__(self, *args, **kwargs)
        return self._calls.call(args, kwargs, self)

    @property
    def state(self):
        """`read_state()`. torch.compile reads an attribute that is written in C afresh at each call."""
        return self.read_state()
