"""An exported kernel runs without the compiler, and a file that cannot run says why."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import ArgumentError, FormatError, ToolchainError, UnsupportedError
from tilelang.jit import export
from tilelang.runtime import archive

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "scale-version-1.tlk"
VERSION_2 = VERSION_1.with_name("scale-version-2.tlk")
on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def scale():
    rows = T.dynamic("rows")

    @T.prim_func
    def scale(X: T.Tensor((rows, 64)), factor: T.float32, Y: T.Tensor((rows, 64))):
        with T.Kernel(rows, threads=16) as b:
            for j in T.Parallel(64):
                Y[b, j] = X[b, j] * factor

    return scale


def test_a_loaded_kernel_takes_aligned_misaligned_and_overlapping_tensors(on, tmp_path):
    on.compile(scale()).export(tmp_path / "scale.tlk")
    kernel, memory = tilelang.load(tmp_path / "scale.tlk", on.target), on.randn(2, 193)
    x, y = memory[0, :192].view(3, 64), on.zeros(3, 64)
    for source, destination, builds in ((x, y, 1), (y, y, 2), (memory[1, :192].view(3, 64), y, 3)):
        expected = source * 3
        kernel(source, 3.0, destination)
        assert torch.equal(destination, expected) and len(kernel._built) == builds
    assert [param.name for param in kernel.params] == ["X", "factor", "Y"]


def test_loading_and_running_imports_neither_tvm_nor_nvrtc(on, tmp_path):
    on.compile(scale(), -1).export(tmp_path / "scale.tlk")
    program = f"""
import sys
sys.path[:0] = {sys.path!r}
sys.modules.update(dict.fromkeys(["tvm", "tvm_ffi", "ml_dtypes", "tqdm", "cuda.bindings.nvrtc"]))
import tilelang, torch
kernel = tilelang.load(sys.argv[1], {on.target!r})
print(kernel(torch.ones(2, 64, device={on.device!r}), 1.5).sum().item())
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "scale.tlk"], capture_output=True, text=True)
    assert done.stdout.strip() == "192.0", done.stderr


def test_a_version_1_file_opens():
    kernel = tilelang.load(VERSION_1)
    assert (kernel.arch, kernel.out_idx) == ("sm_90a", [2]) and kernel.program.image.startswith(b"\x7fELF")
    assert [param.shape for param in kernel.params] == [["rows", 64], [], ["rows", 64]]
    with pytest.raises(ArgumentError, match="`X` must be on a CUDA device"):
        kernel(torch.ones(2, 64), 1.0)


@pytest.mark.skipif(not on_hopper, reason="needs a Hopper GPU")
def test_a_version_1_file_runs():
    kernel, memory = tilelang.load(VERSION_1), torch.randn(129, device="cuda")
    for x in (memory[:128].view(2, 64), memory[1:].view(2, 64)):
        assert torch.equal(kernel(x, 0.5), x * 0.5)


def test_a_wrong_gpu_is_named(monkeypatch):
    module = tilelang.runtime.gpu.GpuModule(b"", tilelang.load(VERSION_1).program.plan, "sm_90a")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 6))
    with pytest.raises(ToolchainError, match="`scale` was compiled for sm_90a, but cuda:0 is sm_86"):
        module.load(0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: b"\x7fELF" + data, "is not a file that tilelang wrote"),
        (lambda data: data[:8], "is damaged"),
        (lambda data: data[:-1], "is damaged"),
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], "is damaged"),
        (lambda data: data[:8] + b"\x63" + data[9:], "format version 99, and this tilelang reads up to"),
        (lambda data: archive.pack({"other": b""}), "is not an exported kernel"),
    ],
)
def test_a_bad_file_says_what_is_wrong(tmp_path, edit, message):
    (tmp_path / "bad.tlk").write_bytes(edit(VERSION_1.read_bytes()))
    with pytest.raises(FormatError, match=message):
        tilelang.load(tmp_path / "bad.tlk")


def test_the_simulator_refuses_source_written_for_other_headers(monkeypatch):
    monkeypatch.setattr(tilelang.cache, "native_digest", lambda *folders: "newer")
    with pytest.raises(UnsupportedError, match="runs only on a GPU"):
        tilelang.load(VERSION_1, "sim")


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere/scale.tlk'$"):
        archive.write_whole(tmp_path / "nowhere" / "scale.tlk", b"")


def test_a_file_holds_no_python_text_or_path_unless_asked(tmp_path):
    rows, columns = T.dynamic("rows, columns")

    @T.prim_func
    def main(X: T.Tensor((rows,)), limit: T.int32, Y: T.Tensor((rows, columns), T.int32)):
        assert limit != 123456
        with T.Kernel(rows, threads=1) as b:
            assert X[b] != 2 * (300 + 21)  # A private remark.
            T.device_assert(X[b] > 0, "must be positive")
            Y[b, 0] = b * columns  # The launcher checks that this fits, and names the line.

    kernel = tilelang.compile(main, target="cuda -arch=sm_90a", compile_flags=["-lineinfo", f"-I{tmp_path}"])
    secrets = [b"test_export", b"private remark", b"limit != 123456", b"X[b] != 2 *", tmp_path.name.encode()]
    for with_python in (False, True):
        kernel.export(tmp_path / "kernel.tlk", with_python=with_python)
        contents = b"".join(archive.unpack((tmp_path / "kernel.tlk").read_bytes(), "", export.VERSION)[1].values())
        assert [secret in contents for secret in secrets] == [with_python] * len(secrets)
        assert b"must be positive" in contents and b"may not fit in int32" in contents


def test_a_version_2_file_gives_other_gpus_its_ptx(monkeypatch):
    kernel = pickle.loads(pickle.dumps(tilelang.load(VERSION_2)))
    assert kernel.arch == "sm_86" and kernel.program.image.startswith(b"\x7fELF")
    if torch.cuda.is_available():
        memory = torch.randn(129, device="cuda")
        for x in (memory[:128].view(2, 64), memory[1:].view(2, 64)):
            assert torch.equal(kernel(x, 0.5), x * 0.5)
    for device, (capability, arch) in enumerate({(8, 9): "sm_86", (8, 0): "compute_80", (14, 2): "compute_80"}.items()):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index, found=capability: found)
        launcher = kernel._launcher_for(100 + device)
        assert [program.arch for program, built in kernel._built.values() if built is launcher] == [arch]


def test_ptx_is_labelled_for_an_older_driver_of_its_major_version(monkeypatch):
    for driver, label in {(13, 0): b"9.0", (13, 2): b"9.0", (13, 5): b"9.5", (14, 0): b"9.5", (12, 8): b"9.5"}.items():
        monkeypatch.setattr(tilelang.runtime.gpu, "driver_version", lambda found=driver: found)
        assert tilelang.runtime.gpu._within_reach(b"//\n.version 9.5\n") == b"//\n.version %s\n" % label
