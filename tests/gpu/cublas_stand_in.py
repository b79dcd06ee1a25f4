"""Stands in for `nvmath.bindings.cublasLt`, and refuses what NVIDIA's library might.

The rules are those of cublasLt.h and of the manual's page on cublasLtMatmul. The names, enums,
signatures and attributes' sizes are the real bindings'. Where the manual is silent it takes the
worse case: relu turns NaN into 0, and an algorithm's first use may not be captured.
"""

import ctypes
import inspect
import itertools
import types

import numpy as np
from nvmath.bindings import cublasLt as real

R_32F, R_16BF, COMPUTE_32F = 0, 14, 68
ITEM_BYTES = {R_32F: 4, R_16BF: 2}
#: The types of A, B and D that go with COMPUTE_32F.
TYPES = {(R_32F, R_32F, R_32F), (R_16BF, R_16BF, R_32F), (R_16BF, R_16BF, R_16BF)}
EPILOGUES = {real.Epilogue[name] for name in ("DEFAULT", "RELU", "BIAS", "RELU_BIAS")}
#: By kind of descriptor: the attributes that are understood, with their defaults.
DEFAULTS = {
    "matmul_desc": {"TRANSA": 0, "TRANSB": 0, "EPILOGUE": 1, "BIAS_POINTER": 0},
    "matrix_layout": {"ORDER": 0, "BATCH_COUNT": 1, "STRIDED_BATCH_OFFSET": 0},
    "matmul_preference": {"MAX_WORKSPACE_BYTES": 0, "REDUCTION_SCHEME_MASK": 7}
    | {f"MIN_ALIGNMENT_{name}_BYTES": 256 for name in "ABCD"},
}
ATTRIBUTES = {
    "matmul_desc": real.MatmulDescAttribute,
    "matrix_layout": real.MatrixLayoutAttribute,
    "matmul_preference": real.MatmulPreferenceAttribute,
}


def at(address, dtype, count=1):
    return np.frombuffer(
        (ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype
    )


def as_bf16(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF).astype("u2")


def widened(values):
    return (values.astype(np.uint32) << 16).view(np.float32) if values.itemsize == 2 else values


def elements(layout):
    between = (layout.BATCH_COUNT - 1) * layout.STRIDED_BATCH_OFFSET
    return between + (layout.cols - 1) * layout.ld + layout.rows


def matrices(address, layout):
    size = ITEM_BYTES[layout.type]
    flat = at(address, np.float32 if size == 4 else np.uint16, elements(layout))
    strides = layout.STRIDED_BATCH_OFFSET * size, size, layout.ld * size
    shape = layout.BATCH_COUNT, layout.rows, layout.cols
    return np.lib.stride_tricks.as_strided(flat, shape, strides)


class CublasLt:
    def __init__(self, machine):
        self._machine, self._numbers = machine, itertools.count(1)
        self.descriptors, self._handles, self._algorithms = {}, {}, {}
        #: The types of A, B and D, and the epilogue, of each product that was run.
        self.ran = set()

    def __getattr__(self, name):
        genuine = getattr(real, name)
        if isinstance(genuine, type):
            return genuine
        kind = next((kind for kind in DEFAULTS if name.startswith(kind)), None)

        def call(*arguments):
            inspect.signature(genuine).bind(*arguments)
            assert all(isinstance(word, int) for word in arguments), arguments
            if kind and not name.endswith("_create"):
                return getattr(type(self), name.removeprefix(kind))(self, kind, *arguments)
            return getattr(type(self), f"_{name}")(self, *arguments)

        return call

    def _get_version(self):
        return 120903

    def _create(self):
        assert self._machine.stream().captured is None, "a handle's creation may not be captured"
        self._handles[number := next(self._numbers)] = self._machine.stream().device
        return number

    def _new(self, kind, **fields):
        number = next(self._numbers)
        self.descriptors[kind, number] = types.SimpleNamespace(**DEFAULTS[kind], **fields)
        return number

    def _matmul_desc_create(self, compute_type, scale_type):
        assert (compute_type, scale_type) == (COMPUTE_32F, R_32F), "unsupported types"
        return self._new("matmul_desc")

    def _matrix_layout_create(self, kind, rows, cols, ld):
        assert rows > 0 and cols > 0, "an empty matrix"
        assert ld >= rows, "the leading dimension is too small"
        return self._new("matrix_layout", type=kind, rows=rows, cols=cols, ld=ld)

    def _matmul_preference_create(self):
        return self._new("matmul_preference")

    def _set_attribute(self, kind, number, attribute, address, size_bytes):
        name = ATTRIBUTES[kind](attribute).name
        dtype = np.dtype(getattr(real, f"get_{kind}_attribute_dtype")(attribute))
        assert name in DEFAULTS[kind] and size_bytes == dtype.itemsize, f"the size of {name}"
        setattr(self.descriptors[kind, number], name, at(address, dtype).item())

    def _destroy(self, kind, number):
        del self.descriptors[kind, number]

    def _problem(self, handle, operation, *layouts):
        assert self._handles[handle] == self._machine.stream().device, "another device's handle"
        how = self.descriptors["matmul_desc", operation]
        a, b, c, d = (self.descriptors["matrix_layout", number] for number in layouts)
        assert (a.type, b.type, d.type) in TYPES and c == d, "unsupported types"
        assert how.EPILOGUE in EPILOGUES and {how.TRANSA, how.TRANSB} <= {0, 1}
        assert not (d.ORDER and how.EPILOGUE != real.Epilogue.DEFAULT), "an epilogue by rows"
        assert not (a.ORDER or b.ORDER or d.ORDER), "the stand-in knows only the order by columns"
        m, k = (a.cols, a.rows) if how.TRANSA else (a.rows, a.cols)
        depth, n = (b.cols, b.rows) if how.TRANSB else (b.rows, b.cols)
        assert (m, n, k) == (d.rows, d.cols, depth), "the shapes do not match"
        assert a.BATCH_COUNT == b.BATCH_COUNT == d.BATCH_COUNT < 2**16, "the batch counts"
        assert d.BATCH_COUNT == 1 or d.ld * d.cols <= d.STRIDED_BATCH_OFFSET, "results overlap"
        return [types.SimpleNamespace(**vars(one)) for one in (how, a, b, d)]

    def _matmul_algo_get_heuristic(self, handle, operation, a, b, c, d, wishes, most, out, count):
        problem = self._problem(handle, operation, a, b, c, d)
        wishes = self.descriptors["matmul_preference", wishes]
        assert most > 0
        assert wishes.REDUCTION_SCHEME_MASK in (0, 2), "parts of a sum would be rounded"
        # The algorithm needs all the alignment and the workspace that it was promised.
        needs = [getattr(wishes, f"MIN_ALIGNMENT_{name}_BYTES") for name in "ABCD"]
        assert all(need > 0 and not need & need - 1 for need in needs)
        (result,) = at(out, real.matmul_heuristic_result_dtype)
        result["algo"]["data_"][0] = number = next(self._numbers)
        result["workspace_size"], at(count, np.int32)[0] = wishes.MAX_WORKSPACE_BYTES, 1
        self._algorithms[number] = types.SimpleNamespace(
            problem=problem, needs=needs, workspace_bytes=wishes.MAX_WORKSPACE_BYTES, loaded=False
        )

    def _matmul(self, handle, operation, alpha, a, la, b, lb, beta, c, lc, d, ld, *rest):
        algorithm, workspace, workspace_bytes, stream = rest
        machine, queue = self._machine, self._machine.stream()
        assert stream == queue.ptr, "any other stream would escape a capture"
        how, *layouts = problem = self._problem(handle, operation, la, lb, lc, ld)
        chosen = self._algorithms[at(algorithm, np.uint64).item()]
        assert chosen.problem == problem, "the algorithm is for another problem"
        assert chosen.loaded or queue.captured is None, "loading a kernel may not be captured"
        chosen.loaded = True
        assert not workspace % 256 and workspace_bytes >= chosen.workspace_bytes, "the workspace"
        assert (at(alpha, np.float32), at(beta, np.float32), c) == (1, 0, d)
        spans = []
        for address, one, need in zip(
            (a, b, d, c), [*layouts, layouts[2]], chosen.needs, strict=True
        ):
            size = ITEM_BYTES[one.type]
            strides = one.ld * size | one.STRIDED_BATCH_OFFSET * size
            assert not (address | strides) % need, "less aligned than was promised"
            assert layouts[0].type == R_32F or need >= 16, "too unaligned for tensor cores"
            spans.append((address, elements(one) * size))
        out = layouts[2]
        assert all(x + size <= d or d + spans[2][1] <= x for x, size in spans[:2]), "an overlap"
        bias = None
        if how.EPILOGUE & real.Epilogue.BIAS:
            assert how.BIAS_POINTER and not how.BIAS_POINTER % 16, "the bias's alignment"
            bias = types.SimpleNamespace(**vars(out) | {"cols": 1, "BATCH_COUNT": 1})
            spans.append((how.BIAS_POINTER, out.rows * ITEM_BYTES[out.type]))

        def run():
            self.ran.add((*(one.type for one in layouts), how.EPILOGUE))
            left, right = (widened(matrices(*one)) for one in zip((a, b), layouts, strict=False))
            with np.errstate(all="ignore"):
                sums = (left.mT if how.TRANSA else left) @ (right.mT if how.TRANSB else right)
                sums += widened(matrices(how.BIAS_POINTER, bias)) if bias else 0
            sums = np.fmax(sums, 0) if how.EPILOGUE & real.Epilogue.RELU else sums
            matrices(d, out)[...] = as_bf16(sums) if out.type == R_16BF else sums

        if machine.only is None:
            queue.add(run, capturable=True, touches=[*spans, (workspace, workspace_bytes)])
