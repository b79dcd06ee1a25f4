"""Gives our calls to NVIDIA's own bindings and library, and reads the descriptors back.

Without a device there is no handle, so the two calls that need one get as far as their refusal.
"""

import contextlib
import itertools

import numpy as np
import pytest
from nvmath import CudaDataType
from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import ComputeType

from slotrain._native.cuda.cublas import WORKSPACE_BYTES, Cublas, Gemm, Operand
from tests.gpu.cublas_stand_in import ATTRIBUTES, at


def read(kind, descriptor, names):
    values = []
    for attribute in (ATTRIBUTES[kind][name] for name in names.split()):
        value = np.zeros(1, getattr(lt, f"get_{kind}_attribute_dtype")(attribute))
        places = value.ctypes.data, value.nbytes, (written := np.zeros(1, np.uint64)).ctypes.data
        getattr(lt, f"{kind}_get_attribute")(descriptor, attribute, *places)
        assert written == value.nbytes
        values.append(value.item())
    return values


class WithoutHandle:
    def __getattr__(self, name):
        return getattr(lt, name)

    def create(self):
        return 0

    def matmul_algo_get_heuristic(self, *arguments):
        with pytest.raises(lt.cuBLASLtError):
            lt.matmul_algo_get_heuristic(*arguments)
        self.asked, at(arguments[-1], np.int32)[0] = arguments, 1


def main():
    library, count = WithoutHandle(), 0
    assert lt.matmul_heuristic_result_dtype.fields["algo"][1] == 0
    for turn_a, relu, bias, matrices in itertools.product(
        [False, True], [False, True], [0, 512], [1, 3]
    ):
        a = Operand(4096, 8, 24, 2) if turn_a else Operand(4096, 24, 8, 2)
        gemm = Gemm(
            Operand(1024, 24, 16, 4),
            a,
            Operand(8192, 8, 16, 2),
            bias,
            turn_a,
            False,
            relu,
            matrices,
        )
        with contextlib.ExitStack() as made:
            multiply = Cublas(library, 0, 0, 1 << 20).prepare(gemm, made)
            _, operation, *layouts, wishes = library.asked[:7]
            name = "_".join(["RELU"] * relu + ["BIAS"] * bool(bias)) or "DEFAULT"
            types = ComputeType.COMPUTE_32F, CudaDataType.CUDA_R_32F
            names = "COMPUTE_TYPE SCALE_TYPE TRANSA TRANSB EPILOGUE BIAS_POINTER"
            assert read("matmul_desc", operation, names) == [
                *types,
                0,
                turn_a,
                lt.Epilogue[name],
                bias,
            ]
            for layout, one in zip(layouts, (gemm.b, a, gemm.out, gemm.out), strict=True):
                kind = CudaDataType["CUDA_R_16BF" if one.item_bytes == 2 else "CUDA_R_32F"]
                wanted = [kind, lt.Order.COL, one.columns, one.rows, one.columns, matrices]
                assert (
                    read("matrix_layout", layout, "TYPE ORDER ROWS COLS LD BATCH_COUNT") == wanted
                )
            names = "MAX_WORKSPACE_BYTES MIN_ALIGNMENT_A_BYTES MIN_ALIGNMENT_D_BYTES"
            assert read("matmul_preference", wishes, names) == [WORKSPACE_BYTES, 32, 64]
            with pytest.raises(lt.cuBLASLtError):
                multiply()
        count += 1
    print(count, "products")


if __name__ == "__main__":
    main()
