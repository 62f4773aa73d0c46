# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""The one launcher for all kernels: it binds and checks arguments by a launch plan, and launches.

It reaches torch through DLPack's C interface and the driver through function pointers, so it links
against neither.
"""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

import enum
import numbers
import types
import weakref

import numpy
import torch

from tilelang.errors import ArgumentError
from tilelang.runtime.autograd import forbid_gradient
from tilelang.runtime.gpu import TENSOR_MAP_SWIZZLES, TENSOR_MAP_TYPES
from tilelang.runtime.overlap import require_own_elements, share_memory
from tilelang.runtime.signature import needed_sizes, storage_of

# These share the imports above. As one unit of compilation, they are inlined into each other.
include "abi.pxi"
include "formulas.pxi"
include "parameters.pxi"
include "launches.pxi"
include "guards.pxi"
include "calls.pxi"
include "callables.pxi"


cdef extern from "alloca.h":
    void* alloca(size_t)


# What torch.compile's own code allocates with. They skip the dispatcher, and use the current device.
cdef object allocators = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
cdef object new_cpu_tensor = getattr(allocators, "_empty_strided_cpu", None)
cdef object new_cuda_tensor = getattr(allocators, "_empty_strided_cuda", None)
cdef object is_grad_enabled = torch.is_grad_enabled
cdef object increment_versions = torch._C._increment_version
cdef dict forward_ad = vars(torch.autograd.forward_ad)
cdef frozenset NONE_UNALIGNED = frozenset()


@cython.final
cdef class Loaded:
    """A module, ready for callers in one context. `context` is where it launches."""

    cdef void* context
    cdef void* callers_context
    cdef int index
    cdef list functions, resident
    cdef object device

    def __init__(self, device, uint64_t context, list functions, list resident):
        self.device, self.context, self.functions, self.resident = device, <void*>context, functions, resident


@cython.final
cdef class Launcher:
    """Calls one variant of a kernel.

    `module` has `device_type`, `entry_points()`, `current_device()`, `load(index)`, `fail(code)` and on a GPU `pin()`
    and `has_faulty_tensor_maps`.
    When the arguments break this variant's assumptions, `other_variant(unaligned, overlapping)` gives one that fits.
    `for_device(index)`, if set, gives the launcher for that GPU's architecture.
    """

    cdef str name
    cdef list parameters, inputs, allocated, launches, checks, tensors, needed, returned, changed, apart
    cdef dict loaded
    cdef Loaded latest
    cdef object module, other_variant
    cdef public object for_device
    cdef int slot_count, device_type
    cdef bint allows_overlap, is_pinned, mends_maps
    cdef LaunchFunction launch
    cdef EncodeFunction encode
    cdef EncodeIm2colFunction encode_im2col
    cdef GetContextFunction get_context
    cdef SetContextFunction set_context
    cdef IsCapturingFunction is_capturing

    def __init__(self, dict plan, list outputs, module, other_variant):
        self.name, self.slot_count, self.allows_overlap = plan["name"], len(plan["slots"]), plan["allows_overlap"]
        self.parameters = [Parameter(position, entry) for position, entry in enumerate(plan["parameters"])]
        self.allocated = [self.parameters[position] for position in sorted({*outputs, *plan["workspaces"]})]
        self.inputs = [parameter for parameter in self.parameters if parameter not in self.allocated]
        self.tensors = [item for item in self.parameters if (<Parameter>item).is_tensor and (<Parameter>item).is_used]
        self.returned = [self.allocated.index(self.parameters[position]) for position in outputs]
        self.changed = [place for place, item in enumerate(self.inputs) if (<Parameter>item).is_changed]
        self.apart = [(self.parameters[a], self.parameters[b], may_coincide) for a, b, may_coincide in plan["apart"]]
        self.needed = list(needed_sizes(plan, outputs).items())
        self.launches = [Launch(entry, self.parameters) for entry in plan["launches"]]
        self.checks = [(Formula(entry["holds"]), entry["message"]) for entry in plan["checks"]]
        self.module, self.other_variant, self.device_type, self.loaded = module, other_variant, module.device_type, {}
        self.mends_maps = getattr(module, "has_faulty_tensor_maps", False)
        launch, encode, *driver = module.entry_points()
        self.launch, self.encode = <LaunchFunction><uint64_t>launch, <EncodeFunction><uint64_t>encode
        self.encode_im2col = <EncodeIm2colFunction><uint64_t>driver[len(driver) - 1]
        if self.device_type == CUDA_DEVICE:
            self.get_context, self.set_context = <GetContextFunction><uint64_t>driver[0], <SetContextFunction><uint64_t>driver[1]
            self.is_capturing = <IsCapturingFunction><uint64_t>driver[2]

    cpdef Loaded load(self, int device):
        cdef void* context = NULL
        cdef Loaded loaded = self.latest
        if self.get_context != NULL:
            self.get_context(&context)
        if loaded is None or loaded.index != device or loaded.callers_context != context:
            key = device, <uint64_t>context
            loaded = self.loaded.get(key)
            if loaded is None:
                loaded = Loaded(*self.module.load(device))
                loaded.index, loaded.callers_context = device, context
                self.loaded[key] = loaded
            self.latest = loaded
        return loaded

    def __call__(self, *args):
        return self.call(args)

    cpdef object call(self, tuple args):
        cdef int count = len(self.inputs), device = -1, i
        if len(args) != count:
            names = ", ".join([(<Parameter>item).name for item in self.inputs])
            raise ArgumentError(f"`{self.name}` takes {count} arguments ({names}), but got {len(args)}")
        cdef int64_t* slots = <int64_t*>alloca(9 * self.slot_count + 8)
        cdef char* strengths = <char*>(slots + self.slot_count)
        cdef DLTensor* tensors = <DLTensor*>alloca(sizeof(DLTensor) * (count + 1))
        cdef Parameter parameter, first = None
        memset(slots, 0, 9 * self.slot_count)
        for i in range(count):
            parameter, value = <Parameter>self.inputs[i], args[i]
            if not parameter.is_tensor:
                parameter.take_scalar(value, slots + parameter.slot)
                if not parameter.is_pointer or not isinstance(value, Tensor):
                    continue
            elif value is None and not parameter.is_used:
                continue
            parameter.describe(value, tensors + i, self.device_type)
            if device < 0:
                device, first = tensors[i].device_id, parameter
            elif tensors[i].device_id != device and self.device_type == CUDA_DEVICE:
                raise parameter.refusal(f"be on cuda:{device}, like `{first.name}`", f"is on {value.device}")
            if parameter.is_tensor:
                parameter.bind(tensors + i, slots, strengths)
        for slot, message in self.needed:
            if not strengths[<int>slot]:
                raise ArgumentError(message)
        for i in range(count):
            if (<Parameter>self.inputs[i]).is_tensor and args[i] is not None:
                (<Parameter>self.inputs[i]).check(args[i], tensors + i, slots)
        for formula, message in self.checks:
            if not (<Formula>formula).value(slots):
                raise ArgumentError(f"The arguments of `{self.name}` fail its assertion: {message}")
        if self.device_type != CUDA_DEVICE:
            device = 0
        elif device < 0:
            device = self.module.current_device()
        if self.for_device is not None and (self.latest is None or self.latest.index != device):
            other = self.for_device(device)
            if other is not self:
                return (<Launcher>other).call(args)
        cdef Loaded loaded = self.load(device)
        cdef list made = self.allocate(slots, strengths, loaded) if self.allocated else None
        if self.device_type != CUDA_DEVICE:
            self.module.start_call(made or ())
        cdef list results = [made[<int>place] for place in self.returned] if self.returned else None
        cdef list changed = None
        if self.changed:
            changed = [args[<int>place] for place in self.changed if isinstance(args[<int>place], Tensor)]
        if self.wants_gradient(args):
            sources = [args[i] for i in range(count) if (<Parameter>self.inputs[i]).may_require_grad]
            forbid_gradient(self.name, sources, changed or [], results or [])
        if loaded.callers_context == loaded.context:
            self.run(slots, loaded, NONE_UNALIGNED)
        else:
            self.set_context(loaded.context)
            try:
                self.run(slots, loaded, NONE_UNALIGNED)
            finally:
                if loaded.callers_context != NULL:
                    self.set_context(loaded.callers_context)
        if changed:
            increment_versions(changed)
        return results[0] if results is not None and len(results) == 1 else results

    cdef bint wants_gradient(self, tuple args) except -1:
        cdef int i
        if forward_ad["_current_level"] >= 0:
            return True
        if is_grad_enabled():
            for i in range(len(args)):
                if (<Parameter>self.inputs[i]).may_require_grad and isinstance(args[i], Tensor) and args[i].requires_grad:
                    return True
        return False

    cdef list allocate(self, int64_t* slots, char* strengths, Loaded loaded):
        cdef DLTensor tensor
        cdef list made = []
        allocator = new_cpu_tensor
        if self.device_type == CUDA_DEVICE:
            allocator = new_cuda_tensor if loaded.callers_context == loaded.context else None
        for item in self.allocated:
            value = (<Parameter>item).allocate(slots, allocator, loaded.device)
            torch_api.describe(<void*>value, &tensor)
            if self.device_type == CUDA_DEVICE and tensor.device_id != loaded.index:
                value = (<Parameter>item).allocate(slots, None, loaded.device)
                torch_api.describe(<void*>value, &tensor)
            (<Parameter>item).bind(&tensor, slots, strengths)
            made.append(value)
        return made

    cdef bint overlaps(self, int64_t* slots) noexcept:
        cdef int64_t* written
        cdef int64_t* other
        for a in self.tensors:
            if (<Parameter>a).is_written:
                written = slots + (<Parameter>a).slot
                for b in self.tensors:
                    other = slots + (<Parameter>b).slot
                    if a is not b and written[1] < other[2] and other[1] < written[2]:
                        return True
        return False

    cdef int require_apart(self, int64_t* slots) except -1:
        for a, b, may_coincide in self.apart:
            first, second = slots + (<Parameter>a).slot, slots + (<Parameter>b).slot
            if first[1] < second[2] and second[1] < first[2]:
                if share_memory((<Parameter>a).footprint(slots), (<Parameter>b).footprint(slots), may_coincide):
                    raise ArgumentError(
                        f"`{(<Parameter>a).name}` and `{(<Parameter>b).name}` overlap, and `{self.name}` moves more "
                        "from one to the other than it can hold in between. Pass a .clone() of the first."
                    )
        return 0

    cdef int run(self, int64_t* slots, Loaded loaded, frozenset unaligned) except -1:
        """Launch in the current context, which is `loaded`'s."""
        cdef Launch launch
        cdef Launcher other
        cdef int i, place, code, capture = 0
        cdef bint overlapping = not self.allows_overlap and self.overlaps(slots)
        cdef LaunchConfig* configs = <LaunchConfig*>alloca(sizeof(LaunchConfig) * (len(self.launches) + 1))
        cdef char* runs = <char*>alloca(len(self.launches) + 1)
        if self.apart:
            self.require_apart(slots)
        cdef void* stream = NULL
        if self.device_type == CUDA_DEVICE:
            torch_api.current_stream(CUDA_DEVICE, loaded.index, &stream)
        if stream != NULL and not self.is_pinned:  # The default stream cannot be captured.
            self.is_capturing(stream, &capture)
            if capture:
                self.module.pin()
                self.is_pinned = True
        # No Python runs from here to the launch, or another thread could encode its own tensors in the descriptors.
        unfit = None
        for item in self.tensors:
            if not (<Parameter>item).is_aligned(slots):
                unfit = (unfit or unaligned) | {(<Parameter>item).position}
        for i in range(len(self.launches)):  # All first, so that a bad grid stops the call before any launch.
            launch = <Launch>self.launches[i]
            runs[i] = launch.configure(configs + i, slots, loaded.resident[i])
            if not runs[i]:
                continue
            for item in launch.arguments:
                if type(item) is TensorMap and not (<TensorMap>item).encode(self.encode, self.encode_im2col, self.mends_maps, slots):
                    unfit = (unfit or unaligned) | {(<TensorMap>item).parameter.position}
        if unfit is not None or overlapping:
            unfit = unfit or unaligned
            if unfit == unaligned and not overlapping:
                names = ", ".join([f"`{(<Parameter>self.parameters[i]).name}`" for i in sorted(unfit)])
                raise ArgumentError(f"The instructions of `{self.name}` cannot take the address or strides of {names}")
            other = self.other_variant(unfit, overlapping or self.allows_overlap)
            return other.run(slots, other.load(loaded.index), unfit)
        cdef void** arguments = <void**>alloca(8 * (self.slot_count + 256))
        for i in range(len(self.launches)):
            if not runs[i]:
                continue
            launch = <Launch>self.launches[i]
            launch.put_constants(slots)
            for place in range(len(launch.arguments)):
                item = launch.arguments[place]
                arguments[place] = (<TensorMap>item).encoded if type(item) is TensorMap else <void*>(slots + <int>item)
            configs[i].stream = stream
            code = self.launch(configs + i, <void*><uint64_t>loaded.functions[i], arguments, NULL)
            if code:
                self.module.fail(code)
        return 0
