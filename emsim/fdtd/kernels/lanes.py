"""SIMD vectors of float32 lanes for Numba kernels: 16 on the CPU. LLVM lowers them to the target's instructions."""

import operator
import platform
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model
from numpy.typing import NDArray

if TYPE_CHECKING:

    def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]: ...

else:
    from numba.extending import intrinsic

LANES = 16
FLUSH_SUBNORMALS = 0x8040  # the flush-to-zero and denormals-are-zero bits of MXCSR

_INT32 = ir.IntType(32)
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def allocate_aligned_zeros(*shape: int) -> NDArray[np.float32]:
    """Return float32 zeros that are aligned to a 64-byte cache line."""
    element_count = int(np.prod(shape))
    padded_buffer = np.zeros(element_count + LANES, np.float32)
    start_index = -padded_buffer.ctypes.data % 64 // 4
    return padded_buffer[start_index : start_index + element_count].reshape(shape)


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(f"Lanes{lane_count}")


class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, model_manager: Any, lanes_type: LanesType) -> None:
        super().__init__(model_manager, lanes_type, ir.VectorType(ir.FloatType(), lanes_type.lane_count))


register_model(LanesType)(_LanesModel)


def create_vector_intrinsics(lane_count: int, alignment: int) -> list[Callable[..., Any]]:
    """Return the intrinsics for vectors of `lane_count` lanes, whose addresses are aligned to `alignment` bytes.

    They are `load_vector`, `store_vector`, `broadcast_scalar`, `get_next_lanes` and `get_previous_lanes`.
    """
    lanes_type, llvm_type = LanesType(lane_count), ir.VectorType(ir.FloatType(), lane_count)

    def emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data_pointer = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        index = context.cast(builder, arguments[1], signature.args[1], types.intp)
        return builder.gep(builder.bitcast(data_pointer, llvm_type.as_pointer()), [index])

    def emit_shuffle(builder: Any, low: Any, high: Any, lane_indices: Iterable[int]) -> Any:
        return builder.shuffle_vector(low, high, ir.Constant(ir.VectorType(_INT32, lane_count), list(lane_indices)))

    @intrinsic
    def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
        """Load the vector at `index`, counted in vectors, from a contiguous float32 array."""
        return lanes_type(array, index), lambda context, builder, signature, arguments: builder.load(
            emit_address(context, builder, signature, arguments), align=alignment
        )

    @intrinsic
    def store_vector(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
        def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            builder.store(arguments[2], emit_address(context, builder, signature, arguments), align=alignment)

        return types.void(array, index, lanes_type), generate_ir

    @intrinsic
    def broadcast_scalar(typing_context: Any, value: Any) -> Any:
        def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            seed_vector = builder.insert_element(ir.Constant(llvm_type, None), arguments[0], _INT32(0))
            return emit_shuffle(builder, seed_vector, seed_vector, [0] * lane_count)

        return lanes_type(types.float32), generate_ir

    def create_lane_shift(offset: int) -> Callable[..., Any]:
        """Return an intrinsic that concatenates two vectors, and extracts the vector that starts at lane `offset`."""

        def shift_lanes(typing_context: Any, low: Any, high: Any) -> Any:
            return lanes_type(lanes_type, lanes_type), lambda context, builder, signature, arguments: emit_shuffle(
                builder, arguments[0], arguments[1], range(offset, offset + lane_count)
            )

        return intrinsic(shift_lanes)

    return [load_vector, store_vector, broadcast_scalar, create_lane_shift(1), create_lane_shift(lane_count - 1)]


load_vector, store_vector, broadcast_scalar, get_next_lanes, get_previous_lanes = create_vector_intrinsics(
    LANES, alignment=4
)


def _overload_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Overload a binary operator for vectors with an LLVM instruction that may be contracted to an FMA."""

    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        return left(left, right), lambda context, builder, signature, arguments: getattr(builder, instruction)(
            *arguments, flags=("contract",)
        )

    def select_overload(left, right):  # type: ignore[no-untyped-def]  # Numba requires identical signatures
        return (
            (lambda left, right: apply_instruction(left, right))
            if isinstance(left, LanesType) and left == right
            else None
        )

    overload(operation, jit_options={"forceinline": True})(select_overload)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")


@intrinsic
def swap_float_mode(typing_context: Any, keep_mask: Any, set_mask: Any) -> Any:
    """Set this thread's MXCSR to (old & keep_mask) | set_mask and return the old value. Outside x86 it is a no-op."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _IS_X86:
            return _INT32(0)
        stack_slot = cgutils.alloca_once(builder, _INT32)
        pointer = builder.bitcast(stack_slot, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.stmxcsr"), [pointer])
        old_mode = builder.load(stack_slot)
        builder.store(builder.or_(builder.and_(old_mode, arguments[0]), arguments[1]), stack_slot)
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.ldmxcsr"), [pointer])
        return old_mode

    return types.int32(types.int32, types.int32), generate_ir
