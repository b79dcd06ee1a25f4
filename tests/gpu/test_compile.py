"""NVIDIA's own compiler accepts every kernel. It needs neither a device nor a driver."""

import ctypes
import importlib.metadata
import re

import pytest

from slotrain._native.cuda.device import OPTIONS
from slotrain.trainer.cuda.network import kernel_source


def compiled(source, architecture):
    """The compiler's log, the PTX and the machine code. The last two are empty after an error."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("NVRTC's wheel, which is for Linux only, is not installed")
    # NVRTC opens its built-ins by name, which finds them once they are loaded.
    for pattern in r"libnvrtc-builtins\.so[.\d]+", r"libnvrtc\.so[.\d]+":
        (path,) = (file.locate() for file in files if re.fullmatch(pattern, file.name))
        nvrtc = ctypes.CDLL(str(path))
    program = ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"all.cu", 0, 0, 0)
    from_cupy = "-ftz=true", f"-arch={architecture}", "--device-as-default-execution-space"
    options = [option.encode() for option in (*OPTIONS, *from_cupy)]
    count = len(options)
    failed = nvrtc.nvrtcCompileProgram(program, count, (ctypes.c_char_p * count)(*options))

    def fetch(name):
        size = ctypes.c_size_t()
        assert not getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        assert not getattr(nvrtc, f"nvrtcGet{name}")(program, content)
        return content.raw.rstrip(b"\0")

    results = [fetch("ProgramLog"), *(b"" if failed else fetch(name) for name in ("PTX", "CUBIN"))]
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return results[0].decode(), results[1].decode(), results[2]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles_without_a_warning(architecture):
    log, ptx, machine_code = compiled(kernel_source(), architecture)
    assert not log
    names = re.findall(r"^KERNEL\((\w+)", kernel_source(), re.MULTILINE)
    assert sorted(re.findall(r"\.entry run_(\w+)", ptx)) == sorted(names)
    assert all(f".text.run_{name}\0".encode() in machine_code for name in names)
    # Their order would differ from run to run.
    assert not re.search(r"\b(atom|red)\.\S*\.f(32|64)", ptx)


def test_a_fault_in_a_kernel_is_reported():
    log, _, machine_code = compiled("__global__ void broken() { missing(); }", "sm_90")
    assert "missing" in log and not machine_code
