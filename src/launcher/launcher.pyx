# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""The one launcher for all kernels: it binds and checks arguments by a launch plan, and launches.

It reaches torch through DLPack's C interface and the driver through function pointers, so it links
against neither.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

import numbers

import torch

from tilelang.errors import ArgumentError
from tilelang.runtime.signature import needed_sizes, storage_of


cdef extern from "alloca.h":
    void* alloca(size_t)


cdef extern from "abi.h":
    ctypedef struct DLTensor:
        void* data
        int32_t device_type, device_id, ndim
        uint8_t code, bits
        uint16_t lanes
        int64_t* shape
        int64_t* strides
        uint64_t byte_offset

    ctypedef struct DLPackExchangeAPI:
        int (*describe)(void*, DLTensor*) except -1
        int (*current_stream)(int, int32_t, void**) except -1

    ctypedef struct LaunchAttribute:
        int32_t id
        int32_t value[16]

    ctypedef struct LaunchConfig:
        uint32_t grid[3]
        uint32_t block[3]
        uint32_t shared_bytes
        void* stream
        LaunchAttribute* attributes
        uint32_t attribute_count

    enum: ATTRIBUTE_COOPERATIVE, ATTRIBUTE_DEPENDENT_LAUNCH
    ctypedef int (*LaunchFunction)(const LaunchConfig*, void*, void**, void**) noexcept
    ctypedef int (*EncodeFunction)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                                   const uint32_t*, int, int, int, int) noexcept
    ctypedef int (*GetContextFunction)(void**) noexcept
    ctypedef int (*SetContextFunction)(void*) noexcept


cdef DLPackExchangeAPI* torch_api = <DLPackExchangeAPI*>PyCapsule_GetPointer(
    torch.Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api"
)
cdef object Tensor = torch.Tensor
cdef object TorchDType = torch.dtype
cdef object new_tensor = torch.empty_strided
# What torch.compile's own code allocates with. They skip the dispatcher, and use the current device.
cdef object allocators = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
cdef object new_cpu_tensor = getattr(allocators, "_empty_strided_cpu", None)
cdef object new_cuda_tensor = getattr(allocators, "_empty_strided_cuda", None)
cdef frozenset NONE_UNALIGNED = frozenset()

cdef enum:
    CONSTANT, SLOT, NOT, CHOOSE, ADD, SUB, MUL, FLOOR_DIV, FLOOR_MOD, DIV, REM, MIN, MAX, SHL, SHR, AND, OR, XOR
    LT, LE, GT, GE, EQ, NE
    STACK_DEPTH = 64
    CUDA_DEVICE = 2

OPCODES = {
    "not": NOT, "?": CHOOSE, "+": ADD, "-": SUB, "*": MUL, "//": FLOOR_DIV, "%": FLOOR_MOD, "/": DIV, "rem": REM,
    "min": MIN, "max": MAX, "<<": SHL, ">>": SHR, "&": AND, "|": OR, "^": XOR, "<": LT, "<=": LE, ">": GT, ">=": GE,
    "==": EQ, "!=": NE,
}
TENSOR_MAP_TYPES = {"uint8": 0, "uint16": 1, "uint32": 2, "uint64": 4, "float16": 6, "float32": 7, "bfloat16": 9}


@cython.final
cdef class Formula:
    """An integer expression over the slots."""

    cdef int64_t* program
    cdef int length

    def __cinit__(self, list postfix):
        self.length = len(postfix)
        self.program = <int64_t*>PyMem_Malloc(16 * self.length)
        depth = 0
        for i, item in enumerate(postfix):
            is_slot = isinstance(item, str) and item.startswith("$")
            self.program[2 * i] = SLOT if is_slot else OPCODES.get(item, CONSTANT)
            self.program[2 * i + 1] = int(item[1:]) if is_slot else 0 if isinstance(item, str) else item
            depth += {CONSTANT: 1, SLOT: 1, NOT: 0, CHOOSE: -2}.get(self.program[2 * i], -1)
            if not 0 < depth <= STACK_DEPTH:
                raise ValueError("A size's expression is malformed or nested too deeply")

    def __dealloc__(self):
        PyMem_Free(self.program)

    cdef inline bint is_constant(self) noexcept:
        return self.length == 1 and self.program[0] == CONSTANT

    cdef inline int64_t value(self, const int64_t* slots) except? -1:
        return self.program[1] if self.is_constant() else self.run(slots)

    cdef int64_t run(self, const int64_t* slots) except? -1:
        cdef int64_t stack[STACK_DEPTH]
        cdef int top = -1, i
        cdef int64_t code
        for i in range(self.length):
            code = self.program[2 * i]
            if code <= SLOT:
                top += 1
                stack[top] = slots[self.program[2 * i + 1]] if code == SLOT else self.program[2 * i + 1]
            elif code == NOT:
                stack[top] = not stack[top]
            elif code == CHOOSE:
                top -= 2
                stack[top] = stack[top + 1] if stack[top] else stack[top + 2]
            else:
                top -= 1
                stack[top] = apply(code, stack[top], stack[top + 1])
        return stack[0]


cdef int64_t apply(int64_t code, int64_t a, int64_t b) except? -1:
    if FLOOR_DIV <= code <= REM and b == 0:
        raise ArgumentError("With these arguments, a size or the grid divides by zero")
    if code == ADD: return a + b
    if code == SUB: return a - b
    if code == MUL: return a * b
    if code == FLOOR_DIV: return a // b
    if code == FLOOR_MOD: return a % b
    if code == DIV: return cython.cdiv(a, b)
    if code == REM: return cython.cmod(a, b)
    if code == MIN: return min(a, b)
    if code == MAX: return max(a, b)
    if code == SHL: return a << b
    if code == SHR: return a >> b
    if code == AND: return a & b
    if code == OR: return a | b
    if code == XOR: return a ^ b
    if code == LT: return a < b
    if code == LE: return a <= b
    if code == GT: return a > b
    if code == GE: return a >= b
    return (a == b) == (code == EQ)


@cython.final
cdef class Size:
    """An extent or a stride. If it is `scale * symbol + offset`, it can give the symbol its value."""

    cdef Formula formula
    cdef str text
    cdef int symbol
    cdef int64_t scale, offset, largest

    def __init__(self, dict entry):
        self.formula, self.text = Formula(entry["value"]), entry["text"]
        self.symbol, self.scale, self.offset, bits = entry.get("binds", (-1, 1, 0, 64))
        self.largest = (1 << (bits - 1)) - 1

    cdef inline void bind(self, int64_t actual, int64_t* slots, char* strengths, char strength) noexcept:
        if self.symbol >= 0 and strengths[self.symbol] < strength:
            slots[self.symbol] = actual - self.offset if self.scale == 1 else cython.cdiv(actual - self.offset, self.scale)
            strengths[self.symbol] = strength


@cython.final
cdef class Parameter:
    cdef str name, kind, dtype
    cdef object torch_dtype, least, most
    cdef int slot, position, rank, packing, lanes
    cdef bint is_tensor, is_pointer, is_used, is_written, is_float, is_float32, is_packed, is_static
    cdef tuple fixed_layout
    cdef uint8_t code, bits
    cdef int64_t alignment, element_bytes
    cdef list shape, strides, multiples

    def __init__(self, int position, dict entry):
        cdef DLTensor sample
        self.name, self.kind, self.dtype, self.slot = entry["name"], entry["kind"], entry["dtype"], entry["slot"]
        self.position, self.is_tensor = position, self.kind == "tensor"
        self.is_pointer, self.is_float32 = self.kind == "pointer", self.dtype == "float32"
        self.torch_dtype, self.packing, self.lanes = storage_of(self.dtype)
        self.is_packed = self.dtype.startswith(("int4", "uint4", "float4"))
        self.element_bytes = self.torch_dtype.itemsize * self.lanes
        self.is_float = self.torch_dtype.is_floating_point
        if not self.is_tensor:
            limits = None if self.is_float or self.dtype == "bool" else torch.iinfo(self.torch_dtype)
            self.least, self.most = (0, 1) if limits is None else (limits.min, limits.max)
            return
        empty = torch.empty(0, dtype=self.torch_dtype, device="cpu")
        torch_api.describe(<void*>empty, &sample)
        self.code, self.bits = sample.code, sample.bits
        self.shape = [Size(size) for size in entry["shape"]]
        self.strides = None if entry["strides"] is None else [Size(size) for size in entry["strides"]]
        self.rank, self.is_used, self.is_written = len(self.shape), entry["is_used"], entry["is_written"]
        self.is_static = all([(<Size>size).formula.is_constant() for size in self.shape + (self.strides or [])])
        self.alignment = entry["alignment"]
        self.multiples = [(Formula(formula), factor) for formula, factor in entry["multiples"]]

    cdef object refusal(self, str expected, object actual):
        return ArgumentError(f"`{self.name}` must {expected}, but {actual}")

    cdef int take_scalar(self, object value, int64_t* slot) except -1:
        if self.is_pointer and (value is None or isinstance(value, Tensor)):
            slot[0] = 0 if value is None else value.data_ptr()
        elif self.is_float:
            if type(value) is not float and not isinstance(value, numbers.Real):
                raise self.refusal("be a number", f"is a {type(value).__name__}")
            if self.is_float32:
                (<float*>slot)[0] = <double>value
            elif self.dtype == "float64":
                (<double*>slot)[0] = value
            else:
                rounded = torch.tensor([value], dtype=self.torch_dtype, device="cpu")
                memcpy(slot, <void*><uint64_t>rounded.data_ptr(), rounded.element_size())
        else:
            if type(value) is not int:
                if not isinstance(value, numbers.Integral) and type(value).__name__ not in ("bool", "bool_"):
                    raise self.refusal("be an int", f"is a {type(value).__name__}")
                value = int(value)
            if not self.least <= value <= self.most:
                raise self.refusal(f"fit in {self.dtype}", f"is {value}")
            slot[0] = <int64_t><uint64_t>value if value > 0 else <int64_t>value
        return 0

    cdef int require_device(self, object value, DLTensor* tensor, int device_type) except -1:
        if tensor.device_type != device_type:
            where = "on a CUDA device" if device_type == CUDA_DEVICE else "on the CPU, as the kernel runs on the simulator"
            raise self.refusal(f"be {where}", f"is on {value.device}")
        if tensor.data == NULL and value.numel():
            raise self.refusal("be a dense tensor with memory", f"is a {type(value).__name__} that has none")
        return 0

    cdef int describe(self, object value, DLTensor* tensor, int device_type) except -1:
        if not isinstance(value, Tensor):
            raise self.refusal("be a torch.Tensor", "is None" if value is None else f"is a {type(value).__name__}")
        try:
            torch_api.describe(<void*>value, tensor)
        except Exception:
            raise self.refusal("be a dense tensor with memory", f"is {value.layout} on {value.device}") from None
        self.require_device(value, tensor, device_type)
        if self.is_pointer:
            return 0
        if (tensor.code != self.code or tensor.bits != self.bits) and not (self.is_packed and value.element_size() == 1):
            raise self.refusal(f"have dtype {self.torch_dtype}", f"has {value.dtype}")
        if tensor.ndim != self.rank:
            raise self.refusal(f"have {self.rank} dims ({self.written_shape()})", f"has shape {tuple(value.shape)}")
        if self.lanes > 1 and not self.holds_whole_vectors(tensor):
            raise self.refusal(
                f"hold whole, aligned {self.dtype} values along its last dim",
                f"has shape {tuple(value.shape)}, strides {value.stride()} and storage offset {value.storage_offset()}",
            )
        return 0

    cdef bint holds_whole_vectors(self, DLTensor* tensor) noexcept:
        cdef int dim, last = self.rank - 1
        if last < 0 or tensor.shape[last] % self.lanes or (tensor.strides[last] != 1 and tensor.shape[last]):
            return False
        for dim in range(last):
            if tensor.shape[dim] > 1 and tensor.strides[dim] % self.lanes:
                return False
        return (<int64_t>tensor.data + <int64_t>tensor.byte_offset) % self.element_bytes == 0

    cdef str written_shape(self):
        return ", ".join([(<Size>size).text for size in self.shape])

    cdef inline int64_t extent(self, DLTensor* tensor, int dim) noexcept:
        return self.in_elements(tensor.shape[dim]) if dim == self.rank - 1 else tensor.shape[dim]

    cdef inline int64_t stride(self, DLTensor* tensor, int dim) noexcept:
        return tensor.strides[dim] if dim == self.rank - 1 else self.in_elements(tensor.strides[dim])

    cdef inline int64_t in_elements(self, int64_t count) noexcept:
        """A count of torch's items as a count of the kernel's elements."""
        return count * self.packing if self.lanes == 1 else cython.cdiv(count, self.lanes)

    cdef void bind(self, DLTensor* tensor, int64_t* slots, char* strengths) noexcept:
        cdef int dim
        cdef int64_t size = (tensor.bits * tensor.lanes + 7) // 8, reach = size
        for dim in range(self.rank):
            (<Size>self.shape[dim]).bind(self.extent(tensor, dim), slots, strengths, 2)
            if self.strides is not None:
                # The stride of a dim with one element is arbitrary, so any other source wins.
                (<Size>self.strides[dim]).bind(self.stride(tensor, dim), slots, strengths, 1 + (tensor.shape[dim] > 1))
            reach = reach + (tensor.shape[dim] - 1) * tensor.strides[dim] * size if tensor.shape[dim] and reach else 0
        slots[self.slot] = slots[self.slot + 1] = <int64_t>tensor.data + tensor.byte_offset
        slots[self.slot + 2] = slots[self.slot] + reach

    cdef int check(self, object value, DLTensor* tensor, int64_t* slots) except -1:
        cdef int dim
        cdef int64_t dense = 1
        cdef Size size
        for dim in range(self.rank):
            size = <Size>self.shape[dim]
            if size.formula.value(slots) != self.extent(tensor, dim):
                wanted = tuple([(<Size>other).formula.value(slots) for other in self.shape])
                named = f"({self.written_shape()}) = " if any([(<Size>other).symbol >= 0 for other in self.shape]) else ""
                raise self.refusal(f"have shape {named}{wanted}", f"has shape {tuple(value.shape)}")
            if size.symbol >= 0 and slots[size.symbol] > size.largest:
                raise self.refusal(f"have a size `{size.text}` that fits its type", f"has shape {tuple(value.shape)}")
        if slots[self.slot + 1] == slots[self.slot + 2]:
            return 0
        # Such a view is the imaginary part of a conjugate, so it is contiguous only with one element.
        if (self.strides is not None or slots[self.slot + 2] - slots[self.slot + 1] <= 8) and value.is_neg():
            raise self.refusal("hold its values in memory", "is negated lazily; call .resolve_neg()")
        if self.packing > 1 and self.rank and tensor.shape[self.rank - 1] > 1 and tensor.strides[self.rank - 1] != 1:
            raise self.refusal("be contiguous along its packed last dim", f"has strides {value.stride()}")
        for dim in range(self.rank - 1, -1, -1):
            if tensor.shape[dim] > 1 and self.strides is None and self.stride(tensor, dim) != dense:
                raise self.refusal("be contiguous", f"has strides {value.stride()}; call .contiguous() or use T.StridedTensor")
            if tensor.shape[dim] > 1 and self.strides is not None:
                size = <Size>self.strides[dim]
                if size.formula.value(slots) != self.stride(tensor, dim) or (size.symbol >= 0 and slots[size.symbol] > size.largest):
                    wanted = ", ".join([(<Size>other).text for other in self.strides])
                    raise self.refusal(f"have strides ({wanted}) that fit their types", f"has strides {value.stride()}")
            dense *= self.extent(tensor, dim)
        return 0

    cdef tuple layout(self, int64_t* slots):
        """The shape and strides to allocate, in torch's items."""
        shape = [(<Size>size).formula.value(slots) for size in self.shape]
        if shape and min(shape) < 0:
            raise self.refusal("have a shape with no negative extent", f"these arguments give it {tuple(shape)}")
        cdef int dim, last = self.rank - 1
        if self.strides is None:
            strides = [1] * self.rank
            for dim in range(last, 0, -1):
                strides[dim - 1] = strides[dim] * max(shape[dim], self.packing if dim == last else 1)
        else:
            strides = [(<Size>size).formula.value(slots) for size in self.strides]
        if self.packing != self.lanes:
            if last < 0 or strides[last] != 1 or any([count % self.packing for count in [shape[last], *strides[:last]]]):
                raise self.refusal(f"pack whole rows of {self.dtype}", f"would have shape {tuple(shape)}")
            shape[last] = shape[last] * self.lanes // self.packing
            strides[:last] = [count * self.lanes // self.packing for count in strides[:last]]
        layout = tuple(shape), tuple(strides), self.torch_dtype
        if self.is_static:
            self.fixed_layout = layout
        return layout

    cdef object allocate(self, int64_t* slots, object allocator, object device):
        cdef tuple layout = self.fixed_layout if self.fixed_layout is not None else self.layout(slots)
        if allocator is not None:
            return allocator(*layout)
        return new_tensor(layout[0], layout[1], dtype=self.torch_dtype, device=device)

    cdef bint is_aligned(self, int64_t* slots) except -1:
        if slots[self.slot] & (self.alignment - 1):
            return False
        for formula, factor in self.multiples:
            if (<Formula>formula).value(slots) % <int64_t>factor:
                return False
        return True


@cython.final
cdef class TensorMap:
    """A TMA descriptor. It is encoded again only when its tensor changes."""

    cdef Parameter parameter
    cdef list sizes
    cdef int rank, type, swizzle
    cdef uint32_t box[5]
    cdef uint64_t key[10]
    cdef bint is_encoded
    cdef char storage[192]
    cdef void* encoded

    def __init__(self, dict entry, list parameters):
        self.parameter, self.rank = parameters[entry["parameter"]], len(entry["shape"])
        self.sizes = [Formula(formula) for formula in entry["shape"] + entry["strides"]]
        self.type, self.swizzle = TENSOR_MAP_TYPES[entry["dtype"]], (0, 32, 64, 128).index(entry["swizzle"])
        for dim in range(self.rank):
            self.box[dim] = entry["box"][dim]
        self.encoded = <void*>((<uint64_t>&self.storage[0] + 63) & ~<uint64_t>63)

    cdef bint encode(self, EncodeFunction encode, int64_t* slots) except -1:
        cdef uint64_t key[10]
        cdef uint32_t steps[5]
        cdef int i
        key[0] = slots[self.parameter.slot]
        for i in range(2 * self.rank - 1):
            key[1 + i] = (<Formula>self.sizes[i]).value(slots)
        if not self.is_encoded or memcmp(key, self.key, 16 * self.rank):
            for i in range(5):
                steps[i] = 1
            memcpy(self.key, key, 16 * self.rank)
            self.is_encoded = not encode(self.encoded, self.type, self.rank, <void*>key[0], key + 1, key + 1 + self.rank,
                                         self.box, steps, 0, self.swizzle, 2, 0)
        return self.is_encoded


@cython.final
cdef class Launch:
    cdef str name
    cdef Formula condition
    cdef list grid, arguments, constants
    cdef LaunchConfig config
    cdef LaunchAttribute attributes[2]
    cdef bint is_persistent
    cdef int64_t cluster[3]

    def __init__(self, dict entry, list parameters):
        self.name, self.condition, self.constants = entry["name"], Formula(entry["condition"]), entry["constants"]
        self.grid = [Formula(extent) for extent in entry["grid"]]
        self.arguments = [TensorMap(item, parameters) if isinstance(item, dict) else item for item in entry["arguments"]]
        self.is_persistent, self.config.shared_bytes = entry["persistent"], entry["shared_bytes"]
        for axis in range(3):
            self.cluster[axis] = entry["cluster"][axis]
            self.config.block[axis] = 1 if axis else entry["threads"]
        self.config.attributes = self.attributes
        for key, number in (("dependent", ATTRIBUTE_DEPENDENT_LAUNCH), ("cooperative", ATTRIBUTE_COOPERATIVE)):
            if entry[key]:
                self.attributes[self.config.attribute_count].id = number
                self.attributes[self.config.attribute_count].value[0] = 1
                self.config.attribute_count += 1

    cdef bint configure(self, LaunchConfig* config, int64_t* slots, int64_t resident) except -1:
        """Fill in the grid, and say whether there is anything to launch."""
        cdef int axis
        cdef int64_t extent
        config[0] = self.config
        for slot, value in self.constants:
            slots[<int>slot] = value
        if not self.condition.value(slots):
            return False
        for axis in range(3):
            extent = (<Formula>self.grid[axis]).value(slots)
            if extent <= 0:
                return False
            if extent > (65535 if axis else 0x7FFFFFFF) or extent % self.cluster[axis]:
                raise ArgumentError(f"With these arguments, `{self.name}` cannot have {extent} blocks along axis {axis}")
            config.grid[axis] = min(extent, resident) if self.is_persistent else extent
        return True


@cython.final
cdef class Loaded:
    """A module on one device."""

    cdef void* context
    cdef list functions, resident
    cdef object device

    def __init__(self, device, uint64_t context, list functions, list resident):
        self.device, self.context, self.functions, self.resident = device, <void*>context, functions, resident


@cython.final
cdef class Launcher:
    """Calls one variant of a kernel.

    `module` has `device_type`, `entry_points()`, `current_device()`, `load(index)` and `fail(code)`. When the
    arguments break this variant's assumptions, `other_variant(unaligned, overlapping)` gives one that fits.
    """

    cdef str name
    cdef list parameters, inputs, allocated, launches, checks, tensors, needed, returned
    cdef dict loaded
    cdef Loaded latest
    cdef int latest_device
    cdef object module, other_variant
    cdef int slot_count, device_type
    cdef bint allows_overlap
    cdef LaunchFunction launch
    cdef EncodeFunction encode
    cdef GetContextFunction get_context
    cdef SetContextFunction set_context

    def __init__(self, dict plan, list outputs, module, other_variant):
        self.name, self.slot_count, self.allows_overlap = plan["name"], len(plan["slots"]), plan["allows_overlap"]
        self.parameters = [Parameter(position, entry) for position, entry in enumerate(plan["parameters"])]
        self.allocated = [self.parameters[position] for position in sorted({*outputs, *plan["workspaces"]})]
        self.inputs = [parameter for parameter in self.parameters if parameter not in self.allocated]
        self.tensors = [item for item in self.parameters if (<Parameter>item).is_tensor and (<Parameter>item).is_used]
        self.returned = [self.allocated.index(self.parameters[position]) for position in outputs]
        self.needed = list(needed_sizes(plan, outputs).items())
        self.launches = [Launch(entry, self.parameters) for entry in plan["launches"]]
        self.checks = [(Formula(entry["holds"]), entry["message"]) for entry in plan["checks"]]
        self.module, self.other_variant, self.device_type, self.loaded = module, other_variant, module.device_type, {}
        launch, encode, get_context, set_context = module.entry_points()
        self.launch, self.encode = <LaunchFunction><uint64_t>launch, <EncodeFunction><uint64_t>encode
        self.get_context, self.set_context = <GetContextFunction><uint64_t>get_context, <SetContextFunction><uint64_t>set_context

    cpdef Loaded load(self, int device):
        if self.latest is None or self.latest_device != device:
            if device not in self.loaded:
                self.loaded[device] = Loaded(*self.module.load(device))
            self.latest, self.latest_device = self.loaded[device], device
        return self.latest

    def __call__(self, *args):
        return self.call(args)

    cdef object call(self, tuple args):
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
        if not self.allocated:
            self.run(slots, device, NONE_UNALIGNED)
            return None
        cdef list made = self.allocate(slots, strengths, device)
        self.run(slots, device, NONE_UNALIGNED)
        if len(self.returned) == 1:
            return made[<int>self.returned[0]]
        return [made[<int>place] for place in self.returned] if self.returned else None

    cdef list allocate(self, int64_t* slots, char* strengths, int device):
        cdef Loaded loaded = self.load(device)
        cdef DLTensor tensor
        cdef void* context = NULL
        cdef list made = []
        allocator = new_cpu_tensor
        if self.device_type == CUDA_DEVICE:
            self.get_context(&context)
            allocator = new_cuda_tensor if context == loaded.context else None
        for item in self.allocated:
            value = (<Parameter>item).allocate(slots, allocator, loaded.device)
            torch_api.describe(<void*>value, &tensor)
            if self.device_type == CUDA_DEVICE and tensor.device_id != device:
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

    cdef int run(self, int64_t* slots, int device, frozenset unaligned) except -1:
        cdef Loaded loaded = self.load(device)
        cdef void* previous = loaded.context
        if self.get_context != NULL:
            self.get_context(&previous)
            if previous != loaded.context:
                self.set_context(loaded.context)
        try:
            return self.run_in_context(slots, device, loaded, unaligned)
        finally:
            if previous != loaded.context and previous != NULL:
                self.set_context(previous)

    cdef int run_in_context(self, int64_t* slots, int device, Loaded loaded, frozenset unaligned) except -1:
        cdef Launch launch
        cdef int i, place, code
        cdef bint overlapping = not self.allows_overlap and self.overlaps(slots)
        unfit = None
        for item in self.tensors:
            if not (<Parameter>item).is_aligned(slots):
                unfit = (unfit or unaligned) | {(<Parameter>item).position}
        for entry in self.launches:
            for item in (<Launch>entry).arguments:
                if type(item) is TensorMap and not (<TensorMap>item).encode(self.encode, slots):
                    unfit = (unfit or unaligned) | {(<TensorMap>item).parameter.position}
        if unfit is not None or overlapping:
            unfit = unfit or unaligned
            if unfit == unaligned and not overlapping:
                names = ", ".join([f"`{(<Parameter>self.parameters[i]).name}`" for i in sorted(unfit)])
                raise ArgumentError(f"The instructions of `{self.name}` cannot take the address or strides of {names}")
            return (<Launcher>self.other_variant(unfit, overlapping or self.allows_overlap)).run(slots, device, unfit)
        cdef LaunchConfig* configs = <LaunchConfig*>alloca(sizeof(LaunchConfig) * (len(self.launches) + 1))
        cdef void** arguments = <void**>alloca(8 * (self.slot_count + 256))
        cdef void* stream = NULL
        if self.device_type == CUDA_DEVICE:
            torch_api.current_stream(CUDA_DEVICE, device, &stream)
        for i in range(1, len(self.launches)):  # So that a bad grid stops the call before its first launch.
            (<Launch>self.launches[i]).configure(configs + i, slots, loaded.resident[i])
        for i in range(len(self.launches)):
            launch = <Launch>self.launches[i]
            if not launch.configure(configs + i, slots, loaded.resident[i]):
                continue
            for place in range(len(launch.arguments)):
                item = launch.arguments[place]
                arguments[place] = (<TensorMap>item).encoded if type(item) is TensorMap else <void*>(slots + <int>item)
            configs[i].stream = stream
            code = self.launch(configs + i, <void*><uint64_t>loaded.functions[i], arguments, NULL)
            if code:
                self.module.fail(code)
        return 0


cdef class Callable:
    """Base of kernel objects, so that a call reaches the launcher without a Python frame."""

    cdef public object _launcher

    def __call__(self, *args):
        if type(self._launcher) is Launcher:
            return (<Launcher>self._launcher).call(args)
        return self._launcher(*args)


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
