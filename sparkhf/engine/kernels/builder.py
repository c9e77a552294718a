"""A small language for vector kernels. It wraps llvmlite's IR builder, so that a kernel reads like arithmetic.

A kernel is written by a Python function that runs once, at compile time. Arithmetic on a `Value` and each
`with builder.loop(...)` become machine code. Python's own loops and conditions are unrolled and decided on the spot.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

FLOAT32 = ir.FloatType()
INT8 = ir.IntType(8)
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
KERNEL_NAME = "kernel"
# Adding this to a float of small magnitude rounds it to an integer, which then stands in the sum's lowest bits.
ROUNDING_CONSTANT = 1.5 * 2**23
ROUNDING_CONSTANT_BITS = 0x4B400000


@dataclass(frozen=True)
class Target:
    """The CPU that kernels are compiled for.

    Attributes:
        cpu: LLVM's name for it.
        features: Its instruction sets, as LLVM lists them.
        lanes: How many floats a vector register holds: 16 with AVX-512, and 8 with AVX2.
        has_vnni: Whether one instruction multiplies bytes and adds the products in 32 bits.
        has_amx: Whether it has Intel's matrix units, which oneDNN uses and these kernels do not.
    """

    cpu: str
    features: str
    lanes: int
    has_vnni: bool
    has_amx: bool


def _element_type(value_type: Any) -> Any:
    return value_type.element if isinstance(value_type, ir.VectorType) else value_type


class Value:
    """A number or a vector that exists when the kernel runs. A number that meets a vector is copied to every lane."""

    def __init__(self, builder: KernelBuilder, ir_value: Any) -> None:
        self.builder = builder
        self.ir_value = ir_value

    @property
    def type(self) -> Any:
        return self.ir_value.type

    @property
    def is_float(self) -> bool:
        return _element_type(self.type) == FLOAT32

    def _operands(self, other: Operand) -> tuple[Any, Any]:
        """Returns this value and the other in one type."""
        if not isinstance(other, Value):
            return self.ir_value, ir.Constant(self.type, other)
        if self.type == other.type:
            return self.ir_value, other.ir_value
        return self.broadcast().ir_value, other.broadcast().ir_value

    def _apply(self, instruction: str, other: Operand) -> Value:
        if self.is_float:
            # The flag lets LLVM fuse a multiplication with an addition, and allows no other reordering.
            result = getattr(self.builder.ir, f"f{instruction}")(*self._operands(other), flags=["contract"])
        else:
            result = getattr(self.builder.ir, instruction)(*self._operands(other))
        return Value(self.builder, result)

    def _compare(self, comparison: str, other: Operand) -> Value:
        compare = self.builder.ir.fcmp_ordered if self.is_float else self.builder.ir.icmp_signed
        return Value(self.builder, compare(comparison, *self._operands(other)))

    def __add__(self, other: Operand) -> Value:
        return self._apply("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._apply("div", other)

    def __rtruediv__(self, number: float) -> Value:
        return self.builder.constant(number) / self

    def __floordiv__(self, other: Operand) -> Value:
        return self._apply("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._apply("urem", other)

    def __lshift__(self, bits: int) -> Value:
        return self._apply("shl", bits)

    def __and__(self, other: Operand) -> Value:
        return self._apply("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self._apply("or_", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def where(self, condition: Value, other: Operand) -> Value:
        """Returns this value where the condition holds, and the other elsewhere."""
        return Value(self.builder, self.builder.ir.select(condition.ir_value, *self._operands(other)))

    def minimum(self, other: Operand) -> Value:
        return self.where(self < other, other)

    def maximum(self, other: Operand) -> Value:
        return self.where(self > other, other)

    def round_up(self, multiple: int) -> Value:
        return (self + (multiple - 1)) // multiple * multiple

    def abs(self) -> Value:
        return (self.bitcast(INT32) & 0x7FFFFFFF).bitcast(FLOAT32)

    def sqrt(self) -> Value:
        """Returns the square root of a single float."""
        return self.builder.call("llvm.sqrt.f32", FLOAT32, self)

    def _convert(self, instruction: str, element_type: Any) -> Value:
        is_vector = isinstance(self.type, ir.VectorType)
        new_type = ir.VectorType(element_type, self.type.count) if is_vector else element_type
        return Value(self.builder, getattr(self.builder.ir, instruction)(self.ir_value, new_type))

    def to_float(self) -> Value:
        return self._convert("sitofp", FLOAT32)

    def narrow(self, integer_type: Any) -> Value:
        """Returns the lowest bits of an integer, as the narrower type."""
        return self._convert("trunc", integer_type)

    def round(self) -> Value:
        """Returns the nearest 32-bit integer to a float whose magnitude is under 2 ** 22."""
        return (self + ROUNDING_CONSTANT).bitcast(INT32) - ROUNDING_CONSTANT_BITS

    def bitcast(self, element_type: Any) -> Value:
        """Returns the bits of a vector that fills a register, as a vector of another type."""
        element_bits = 32 if element_type == FLOAT32 else element_type.width
        new_type = ir.VectorType(element_type, self.builder.lanes * 32 // element_bits)
        return Value(self.builder, self.builder.ir.bitcast(self.ir_value, new_type))

    def shuffle(self, lane_indices: list[int]) -> Value:
        """Returns a vector of the given lanes of this one."""
        indices = ir.Constant(ir.VectorType(INT32, len(lane_indices)), lane_indices)
        return Value(self.builder, self.builder.ir.shuffle_vector(self.ir_value, self.ir_value, indices))

    def broadcast(self) -> Value:
        """Returns a vector with this number in every lane. A vector is returned as it is."""
        if isinstance(self.type, ir.VectorType):
            return self
        empty = ir.Constant(ir.VectorType(self.type, self.builder.lanes), ir.Undefined)
        in_first_lane = self.builder.ir.insert_element(empty, self.ir_value, INT32(0))
        return Value(self.builder, in_first_lane).shuffle([0] * self.builder.lanes)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Returns the number that `combine` makes of all the lanes of a vector."""
        vector: Value = self
        while (half := vector.type.count // 2) > 0:
            vector = combine(vector.shuffle(list(range(half))), vector.shuffle(list(range(half, 2 * half))))
        return Value(self.builder, self.builder.ir.extract_element(vector.ir_value, INT32(0)))

    def sum(self) -> Value:
        return self.reduce(Value.__add__)


Operand = Value | int | float
Index = Value | int


class Variable(Value):
    """A value that changes. Each loop that changes it must list it in `updates`."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.builder, initial.ir_value)

    def set(self, value: Value) -> None:
        self.ir_value = value.ir_value


class Array:
    """An address in memory, and the type of the elements there. No index is checked."""

    def __init__(self, builder: KernelBuilder, pointer: Any, element_type: Any) -> None:
        self.builder = builder
        self.pointer = builder.ir.bitcast(pointer, element_type.as_pointer())
        self.element_type = element_type

    def at(self, index: Index) -> Array:
        """Returns the array that starts at that element."""
        pointer = self.builder.ir.gep(self.pointer, [self.builder.index(index).ir_value])
        return Array(self.builder, pointer, self.element_type)

    def view(self, element_type: Any) -> Array:
        """Returns the same memory as an array of another type."""
        return Array(self.builder, self.pointer, element_type)

    def _pointer_to(self, index: Index, value_type: Any) -> Any:
        return self.at(index).view(value_type).pointer

    def __getitem__(self, index: Index) -> Value:
        return Value(self.builder, self.builder.ir.load(self.at(index).pointer, align=1))

    def vector(self, index: Index) -> Value:
        """Returns one element for each lane, from that index on."""
        vector_type = ir.VectorType(self.element_type, self.builder.lanes)
        return Value(self.builder, self.builder.ir.load(self._pointer_to(index, vector_type), align=1))

    def __setitem__(self, index: Index, value: Value) -> None:
        """Stores a number at that index, or a vector from that index on."""
        self.builder.ir.store(value.ir_value, self._pointer_to(index, value.type), align=1)

    def prefetch(self, index: Index) -> None:
        """Asks the CPU to bring that element into its L2 cache. An address outside the array does no harm."""
        address = Value(self.builder, self._pointer_to(index, INT8))
        is_write, locality, is_data = (Value(self.builder, INT32(flag)) for flag in (0, 2, 1))
        self.builder.call("llvm.prefetch.p0", ir.VoidType(), address, is_write, locality, is_data)


class KernelBuilder:
    """Collects the instructions of one kernel.

    Every argument of a kernel is a 64-bit word: an integer, or the address of a tensor. A kernel has those that its
    writer asks for by name.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [INT64.as_pointer()])
        self.function = ir.Function(self.module, signature, KERNEL_NAME)
        self.ir = ir.IRBuilder(self.function.append_basic_block())
        self.argument_names: list[str] = []

    def integer(self, name: str) -> Value:
        """Returns the argument of that name, as an integer."""
        if name not in self.argument_names:
            self.argument_names.append(name)
        return Array(self, self.function.args[0], INT64)[self.argument_names.index(name)]

    def array(self, name: str, element_type: Any = FLOAT32) -> Array:
        """Returns the argument of that name, as a tensor's elements."""
        return Array(self, self.ir.inttoptr(self.integer(name).ir_value, element_type.as_pointer()), element_type)

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else Value(self, INT64(index))

    def constant(self, number: float) -> Value:
        """Returns a Python int as a 32-bit integer, and a Python float as a 32-bit float."""
        return Value(self, INT32(number) if isinstance(number, int) else FLOAT32(number))

    def filled(self, number: float) -> Variable:
        """Returns a new vector variable with that number in every lane."""
        return Variable(self.constant(number).broadcast())

    def lane_numbers(self) -> Value:
        """Returns the vector 0, 1, 2 and so on."""
        return Value(self, ir.Constant(ir.VectorType(INT32, self.lanes), list(range(self.lanes))))

    def call(self, intrinsic: str, result_type: Any, *arguments: Value) -> Value:
        """Calls one of LLVM's intrinsics."""
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = self.module.globals.get(intrinsic) or ir.Function(self.module, signature, intrinsic)
        return Value(self, self.ir.call(function, [argument.ir_value for argument in arguments]))

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1, updates: Sequence[Variable] = ()) -> Iterator[Value]:
        """Repeats the block for each index of `range(start, stop, step)`, which must not be empty."""
        counter = Variable(self.index(start))
        variables = [counter, *updates]
        entry = self.ir.block
        body = self.function.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        # A phi instruction gives a variable its first value on entry, and its last value on each later pass.
        phis = [self.ir.phi(variable.type) for variable in variables]
        for variable, phi in zip(variables, phis, strict=True):
            phi.add_incoming(variable.ir_value, entry)
            variable.ir_value = phi

        yield Value(self, counter.ir_value)

        counter.set(counter + step)
        for variable, phi in zip(variables, phis, strict=True):
            phi.add_incoming(variable.ir_value, self.ir.block)
        after = self.function.append_basic_block()
        self.ir.cbranch((counter < stop).ir_value, body, after)
        self.ir.position_at_end(after)

    def finish(self) -> str:
        """Returns the kernel as LLVM IR."""
        self.ir.ret_void()
        return str(self.module)
