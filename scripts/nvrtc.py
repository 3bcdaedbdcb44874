"""Prints the PTX of a CUDA source file, by NVRTC from NVIDIA's Python package."""

import ctypes
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    folder = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvrtc/lib")
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(folder / "libnvrtc.so.12"))
    source, program = Path(sys.argv[1]), ctypes.c_void_p()
    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)

    def text(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_60")
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(text("ProgramLog"))
    print(text("PTX"), end="")


main()
