import pytest

from onnxruntime_ep_coreml import _core

V1 = "4:cpu,memory:/pods/one\n1:cpuset:/other\n0::/\n"
V1_UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"memory.max": 500}, 500),
        ("0::/\n", {"memory.max": "max"}, None),
        ("0::/a/b:c\n", {"a/b:c/memory.max": 300, "a/memory.max": 700, "d/memory.max": 1}, 300),
        ("0::/a/b\n", {"a/b/memory.max": "max", "a/memory.max": 700}, 700),
        (
            V1,
            {"memory/pods/one/memory.limit_in_bytes": V1_UNLIMITED, "memory/pods/memory.limit_in_bytes": 9},
            9,
        ),
        (V1, {"memory/memory.limit_in_bytes": 400, "memory/other/memory.limit_in_bytes": 1}, 400),
        ("", {}, None),
    ],
    ids=["v2", "v2 unlimited", "v2 own", "v2 parent", "v1 parent", "v1 mounted as the top", "none"],
)
def test_the_lowest_limit_above_the_process_holds(groups, files, expected, tmp_path):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": f"{n}\n" for name, n in files.items()}
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert _core.cgroup_memory_limit(str(tmp_path)) == expected


def test_a_system_without_control_groups(tmp_path):
    assert _core.cgroup_memory_limit(str(tmp_path)) is None
