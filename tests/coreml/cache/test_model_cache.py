"""The cache of packages and compiled models."""

import gc
import os
import platform
import resource
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from harness import open_session
from harness.serving import Layer, finish_script, program, programs, start_script
from onnxruntime_ep_coreml import CoreMLWarning, precompile
from onnxruntime_ep_coreml.coreml.cache.folder import Cache

pytestmark = pytest.mark.filterwarnings("error::onnxruntime_ep_coreml.CoreMLWarning")

FIXED, WIDE = Layer(rows=2), Layer(width=256)
STRICT = {"cpu_fallback": False, "verify_first_run": False}


def serve_once(layer=FIXED, rows=2, **options):
    """Leaves nothing loaded."""
    session = layer.open(**STRICT | options)
    layer.assert_right(session, rows, atol=0.05)
    return program(session)


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def test_a_second_session_loads_from_the_same_path(mac, empty_cache, temporary_folder):
    assert [serve_once().cached for _ in range(2)] == [False, True]
    (entry,) = empty_cache.entries()
    assert {load["path"] for load in mac.calls("load")} == {str(entry.path / "model.mlmodelc")}
    assert entry.description == "CoreML macOS15 fp32 x=2x16"
    assert len(mac.calls("compile")) == 1 and not any(temporary_folder.iterdir())


@pytest.mark.parametrize("width", [2, 256])
def test_one_changed_weight_at_the_same_path_changes_the_result(mac, tmp_path, width):
    layer, path = Layer(rows=2, width=width), tmp_path / "model.onnx"
    for change in (0, 50):
        layer.weight[-1, -1] += change
        layer.model.graph.initializer[0].raw_data = layer.weight.tobytes()
        onnx.save(layer.model, path)
        os.utime(path, (0, 0))
        session = open_session(path, backend="CoreML", **STRICT)
        layer.assert_right(session)
        assert not program(session).cached


@pytest.mark.parametrize(
    "bodies",
    [
        ["y = LeakyRelu<alpha=0.1>(x)", "y = LeakyRelu<alpha=0.1000001>(x)"],
        ["y = Softmax<axis=0>(x)", "y = Softmax<axis=1>(x)"],
        ["a = Exp(x)  y = Sub(a, x)", "a = Exp(x)  y = Sub(x, a)"],
        ["k = Constant<value_float=2.0>()  y = Add(x, k)", "k = Constant<value_float=3.0>()  y = Add(x, k)"],
    ],
)
def test_programs_that_differ_in_one_detail_have_their_own_entries(check, empty_cache, bodies):
    for body in bodies * 2:
        check(f"(float[3,3] x) => (float[3,3] y) {{ {body} }}", backends=["Simulator"])
    assert len(empty_cache.entries()) == 2


def test_the_key_has_the_options_that_matter_and_the_system(mac):
    serve_once()
    for options in ({"compile_mode": "Blocking"}, {"verify_first_run": True}, {"precision": "Float32"}):
        assert serve_once(**options).cached, options
    for options in (
        {"precision": "Float16"},
        {"target": "macOS14"},
        {"ml_compute_units": "CPUOnly"},
        {"specialization_strategy": "FastPrediction"},
        {"allow_low_precision_accumulation_on_gpu": True},
        {"backend": "Simulator"},
    ):
        assert not serve_once(**options).cached, options
    mac.version = (15, 1)
    assert not serve_once().cached


def test_shapes_share_one_weight_file_even_across_sessions(empty_cache):
    packages = [serve_once(WIDE, rows, backend="Simulator").package for rows in (1, 2, 3)]
    assert len({next(Path(package).rglob("weight.bin")).stat().st_ino for package in packages}) == 1
    assert WIDE.weight.nbytes < empty_cache.size() < 1.1 * WIDE.weight.nbytes
    assert serve_once(WIDE, 1, backend="Simulator").cached


def test_compiled_copies_count_and_the_least_recently_used_goes_first(mac, empty_cache):
    bound = int(3.5 * WIDE.weight.nbytes)  # the shared file and two compiled copies
    for rows in (1, 2, 1, 3):
        serve_once(WIDE, rows, model_cache_max_bytes=bound)
        assert empty_cache.size() <= bound
    assert [entry.description.split()[-1] for entry in empty_cache.entries()] == ["x=1x256", "x=3x256"]


def test_a_loaded_entry_outlasts_the_bound_and_clearing(mac, empty_cache):
    session = FIXED.open(model_cache_max_bytes=0, **STRICT)
    empty_cache.clear()
    assert len(empty_cache.entries()) == 1
    FIXED.assert_right(session)
    del session
    gc.collect()
    assert empty_cache.size() == 0


def test_clearing_removes_only_what_the_cache_made(mac, empty_cache, tmp_path):
    serve_once()
    programs_folder = empty_cache.entries()[0].path.parent
    theirs = [empty_cache.directory / "notes.txt", programs_folder / "mine" / "a", tmp_path / "linked" / "b"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("keep")
    (programs_folder / ("0" * 32)).symlink_to(tmp_path / "linked")
    size = empty_cache.size()
    assert empty_cache.clear() == size > 0
    assert empty_cache.entries() == [] and all(path.exists() for path in theirs)


def test_looking_at_a_missing_cache_creates_nothing(tmp_path):
    cache = Cache(tmp_path / "missing")
    assert (cache.entries(), cache.size(), cache.clear(), cache.directory.exists()) == ([], 0, 0, False)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 0x40]) if data else b"?")


@pytest.mark.parametrize("backend", ["CoreML", "Simulator"])
@pytest.mark.parametrize("damage", [flip_last_byte, lambda path: path.write_bytes(b""), Path.unlink])
def test_damage_to_any_file_is_mended(mac, empty_cache, backend, damage):
    serve_once(backend=backend, verify_first_run=True)
    files = [path for path in empty_cache.directory.rglob("*") if path.is_file()]
    assert len(files) > 6
    for path in files:
        if path.exists():
            damage(path)
        status = serve_once(backend=backend, verify_first_run=True)
        assert status.runs == 1
        assert not (status.cached and path.is_relative_to(status.package)), path
        assert serve_once(backend=backend).cached, path


def test_a_cache_deleted_under_a_session_is_made_again(mac, empty_cache):
    session = WIDE.open(**STRICT)
    WIDE.assert_right(session, 1)
    shutil.rmtree(empty_cache.directory)
    WIDE.assert_right(session, 1)
    WIDE.assert_right(session, 2)
    assert len(empty_cache.entries()) == 1


def test_a_path_with_spaces_and_other_letters_reaches_the_compiler(mac, tmp_path, monkeypatch):
    monkeypatch.delattr(sys, "frozen")
    folder = tmp_path / "Modèles compilés [模型] $HOME"
    assert Path(serve_once(model_cache_directory=folder).package).is_relative_to(folder)
    assert all(Path(load["path"]).is_relative_to(folder) for load in mac.calls("load"))


def test_an_unusable_folder_gives_way_to_a_temporary_one(mac, tmp_path, temporary_folder):
    folder = tmp_path / "unusable"
    folder.write_text("keep")
    with pytest.warns(CoreMLWarning, match="unusable cannot be written .*Not a directory"):
        status = serve_once(model_cache_directory=folder)
    assert status.runs == 1 and Path(status.package).is_relative_to(temporary_folder)
    gc.collect()
    assert not any(temporary_folder.iterdir())


@pytest.fixture
def seal(monkeypatch):
    """Makes a folder read-only, and checks after the test that nothing in it changed."""
    sealed, access = {}, os.access

    def make_read_only(folder):
        for path in [folder, *folder.rglob("*")]:
            path.chmod(path.stat().st_mode & 0o555)
        sealed.update({path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]})
        if os.geteuid() == 0:  # whom permissions do not bind
            monkeypatch.setattr(
                os,
                "access",
                lambda path, mode: not (mode & os.W_OK and path in sealed) and access(path, mode),
            )

    yield make_read_only
    assert {path: path.stat().st_mtime_ns for path in sealed} == sealed
    for path in sealed:
        path.chmod(0o755)


def test_a_cache_filled_elsewhere_serves_from_a_read_only_folder(mac, tmp_path, temporary_folder, seal):
    precompile(WIDE.model, map(WIDE.feed, (1, 2)), model_cache_directory=tmp_path / "built")
    folder = Path(shutil.copytree(tmp_path / "built", tmp_path / "image"))
    damaged = Cache(folder).entries()[1].path
    flip_last_byte(damaged / "model.mlmodelc" / "coremldata.bin")
    seal(folder)

    session = WIDE.open(model_cache_directory=folder, model_cache_max_bytes=0)
    WIDE.assert_right(session, 1)
    status = program(session)
    assert (status.cached, status.runs, status.verdict, len(mac.calls("compile"))) == (True, 1, "passed", 2)
    assert Path(status.package).is_relative_to(folder)

    for rows in (2, 3):  # damaged, and missing
        with pytest.warns(CoreMLWarning, match="image cannot be written .*read-only"):
            status = serve_once(WIDE, rows, model_cache_directory=folder)
        assert status.runs == 1 and Path(status.package).is_relative_to(temporary_folder)


def test_a_read_only_entry_has_a_compute_plan(mac, tmp_path, monkeypatch, seal):
    serve_once(model_cache_directory=tmp_path / "image")
    seal(tmp_path / "image")
    monkeypatch.delattr(sys, "frozen")
    status = serve_once(model_cache_directory=tmp_path / "image", profile_compute_plan=True)
    assert status.cached and [op.node for op in status.compute_plan.ops] == ["product", "rectifier"]


def test_the_simulators_entries_outlast_a_change_of_kernel(empty_cache, monkeypatch):
    serve_once(backend="Simulator")
    monkeypatch.setattr(platform, "version", lambda: "that of the container's next host")
    assert serve_once(backend="Simulator").cached


def test_two_caches_can_compile_one_program_at_once(mac, tmp_path, temporary_folder):
    """Core ML compiles both into the same temporary folder."""
    mac.spoil("compile", "hang")
    with ThreadPoolExecutor(2) as pool:
        runs = []
        for count, name in enumerate("ab", 1):
            runs.append(pool.submit(serve_once, model_cache_directory=tmp_path / name))
            mac.wait_for("compile", count)
        mac.mend("compile")
        assert [run.result().runs for run in runs] == [1, 1]
    assert not any(temporary_folder.iterdir())


def test_a_full_disk_does_not_stop_inference(empty_cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    session = WIDE.open(backend="Simulator", compile_mode="Blocking", verify_first_run=False)
    resource.setrlimit(resource.RLIMIT_FSIZE, (WIDE.weight.nbytes // 2, limits[1]))
    try:
        with pytest.warns(CoreMLWarning, match="cannot write to the cache .*ModelCacheDirectory"):
            WIDE.assert_right(session)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert program(session).state == "failed" and empty_cache.size() == 0
    assert serve_once(WIDE, backend="Simulator").runs == 1


def test_processes_share_a_cache_though_one_is_killed_while_writing(
    mac, empty_cache, tmp_path, temporary_folder
):
    script = """
        import sys
        from harness.serving import Layer

        sys.frozen = True
        layer = Layer(width=256)
        session = layer.open(cpu_fallback=False, verify_first_run=False)
        for rows in sys.argv[1:]:
            layer.assert_right(session, int(rows))
    """
    mac.spoil("compile", "hang")
    victim = start_script(tmp_path, script, 1)
    mac.wait_for("compile")
    others = [start_script(tmp_path, script, *rows) for rows in ((1, 2, 3), (3, 2, 1))]
    mac.wait_for("compile", 2)
    victim.kill()
    finish_script(victim, -signal.SIGKILL)
    mac.mend("compile")
    for process in others:
        finish_script(process)
    assert len(mac.calls("compile")) == 4, "each shape once, and once more for the killed process"
    assert all(serve_once(WIDE, rows).cached for rows in (1, 2, 3))
    assert not any(temporary_folder.iterdir())


def test_a_later_run_clears_what_a_killed_process_left(mac, empty_cache, tmp_path, temporary_folder):
    script = """
        import sys
        from harness.serving import Layer

        sys.frozen = True
        Layer(rows=2, width=256).open()
    """
    serve_once()
    size = empty_cache.size()
    mac.spoil("compile", "hang")
    victim = start_script(tmp_path, script)
    mac.wait_for("compile", 2)
    victim.kill()
    finish_script(victim, -signal.SIGKILL)
    assert empty_cache.size() > size and any(temporary_folder.iterdir())
    assert serve_once().cached
    assert empty_cache.size() == size and not any(temporary_folder.iterdir())


def test_the_temporary_cache_of_a_killed_process_is_cleared_too(mac, tmp_path, temporary_folder):
    script = """
        import sys
        from harness.serving import Layer

        sys.frozen = True
        Layer(rows=2).open(model_cache_directory=sys.argv[0])
    """
    mac.spoil("compile", "abort")
    finish_script(start_script(tmp_path, script), -signal.SIGABRT)
    assert len(list(temporary_folder.iterdir())) == 2, "the cache, and the compiler's output"
    Cache.temporary()
    gc.collect()
    assert not any(temporary_folder.iterdir())


def test_precompiled_shapes_serve_their_first_run(mac):
    compiled = precompile(WIDE.model, map(WIDE.feed, range(1, 7)))
    assert [each.shapes for each in compiled] == [{"x": (rows, 256)} for rows in range(1, 7)]
    assert {(each.status.verdict, each.status.cause) for each in compiled} == {("passed", None)}
    session = WIDE.open()
    WIDE.assert_right(session, 1)
    status = programs(session)[1, 256]
    assert (status.runs, status.cached, len(mac.calls("compile"))) == (1, True, 6)


def test_precompile_takes_fixed_shapes_alone_and_tries_a_failure_again(mac):
    mac.spoil("compile", "fail")
    with pytest.warns(CoreMLWarning):
        assert "Failed to compile" in precompile(FIXED.model)[0].status.cause
    mac.mend("compile")
    assert precompile(FIXED.model)[0].status.state == "loaded"
    assert serve_once(cpu_fallback=True).runs == 1


def test_precompile_has_nothing_to_do_on_the_cpu():
    with pytest.raises(ValueError, match="nothing to compile for Backend=CPU"):
        precompile(FIXED.model, backend="CPU")
