"""Sysfs trees modelled on real machines, and the teams that they give."""

from collections import Counter

import pytest

from intelgemm._base.checks import spans
from intelgemm._machine.memory import require_room
from intelgemm._machine.seating import choose_seats, cores_of_rank, seat_of_each_cpu
from intelgemm._machine.topology import parse_list, read_topology


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def machine(root, nodes, sibling=None, without_memory=(), allowed=None, offline=(), files=()):
    """A node is (socket, its cores' first threads). A core's other thread is `sibling` further on."""
    tree = {}
    cpus_of = []
    for socket, firsts in nodes:
        cores = [[cpu] if sibling is None else [cpu, cpu + sibling] for cpu in firsts]
        online = [(core, cpu) for core in cores for cpu in core if cpu not in offline]
        cpus_of.append([cpu for _, cpu in online])
        for core, cpu in online:
            tree[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = spans(set(core) - set(offline))
            tree[f"cpu/cpu{cpu}/topology/physical_package_id"] = socket
            for index, level, size, sharers in ((2, 2, "2048K", spans(core)), (3, 3, "107520K", f"{socket}")):
                cache = {"level": level, "size": size, "type": "Unified", "shared_cpu_list": sharers}
                tree |= {f"cpu/cpu{cpu}/cache/index{index}/{key}": value for key, value in cache.items()}
    for number, (socket, _) in enumerate(nodes):
        tree[f"node/node{number}/cpulist"] = spans(cpus_of[number]).replace("none", "")
        distances = [
            10 if other == number else 12 if theirs == socket else 21
            for other, (theirs, _) in enumerate(nodes)
        ]
        tree[f"node/node{number}/distance"] = " ".join(map(str, distances))
    everything = [cpu for cpus in cpus_of for cpu in cpus]
    tree["cpu/online"] = spans(everything)
    tree["node/online"] = spans(range(len(nodes)))
    tree["node/has_memory"] = spans(set(range(len(nodes))) - set(without_memory))
    write(root / "sys/devices/system", tree)
    write(root, dict(files))
    return read_topology(root, allowed or [*everything, *offline])


def consecutive(*sockets):
    """Nodes for `machine`, from each socket's list of its nodes' sizes."""
    nodes = []
    start = 0
    for socket, sizes in enumerate(sockets):
        for size in sizes:
            nodes.append((socket, range(start, start + size)))
            start += size
    return nodes


def threads_by_node(seating):
    return {node.number: len(node.cpus) for node in seating.nodes}


def test_granite_rapids_with_three_clusters_a_socket(tmp_path):
    topology = machine(tmp_path, consecutive([43, 43, 42], [43, 43, 42]), sibling=256)
    assert len(topology.cpus) == 512
    assert topology.clusters_per_socket == 3
    assert topology.l2_bytes == 2 << 20
    assert choose_seats(topology).cpus == list(range(256))
    assert choose_seats(topology).node_ends == (43, 86, 128, 171, 214, 256)
    assert choose_seats(topology, nodes=[2]).cpus == list(range(86, 128))
    assert choose_seats(topology, 45, nodes=[0]).cpus == [*range(43), 256, 257]
    assert threads_by_node(choose_seats(topology, 43)) == {0: 43}
    assert threads_by_node(choose_seats(topology, 10, nodes=[0, 3])) == {0: 5, 3: 5}
    assert choose_seats(topology, 4, near=84 + 256).cpus == [43, 44, 84, 85]
    assert seat_of_each_cpu(topology, [7, 8, 264]) == {7: 0, 263: 0, 8: 1, 264: 2}


def test_granite_rapids_without_clusters(tmp_path):
    topology = machine(tmp_path, consecutive([128], [128]), sibling=256)
    assert topology.clusters_per_socket == 1
    assert choose_seats(topology).node_ends == (128, 256)


def test_one_last_level_cache_over_four_nodes(tmp_path):
    topology = machine(tmp_path, consecutive([14] * 4, [14] * 4), sibling=112)
    assert threads_by_node(choose_seats(topology)) == dict.fromkeys(range(8), 14)
    assert topology.clusters_per_socket == 4
    assert topology.llc_bytes == 2 * 107520 << 10


def test_a_cluster_has_its_part_of_the_last_level_cache(tmp_path):
    topology = machine(tmp_path, consecutive([4, 4, 4], [4, 4, 4]), allowed=range(4))
    assert topology.llc_bytes == (107520 << 10) // 3


def test_four_cores_share_an_l2(tmp_path):
    shared = {f"sys/devices/system/cpu/cpu{cpu}/cache/index2/shared_cpu_list": "0-3" for cpu in range(4)}
    assert machine(tmp_path, consecutive([4]), files=shared).l2_bytes == 512 << 10


def test_nodes_without_cpus_hold_weights_but_no_team(tmp_path):
    topology = machine(tmp_path, [*consecutive([14] * 4), *[(0, [])] * 4], sibling=56)
    assert topology.clusters_per_socket == 4
    assert [
        (node.number, node.memory_node) for node in choose_seats(topology, nodes=[1], memory_node=5).nodes
    ] == [(1, 5)]
    with pytest.raises(ValueError, match=r"nodes with allowed CPUs \(0-3\), got \[5\]"):
        choose_seats(topology, nodes=[5])


def test_interleaved_sockets(tmp_path):
    topology = machine(tmp_path, [(0, range(0, 8, 2)), (1, range(1, 8, 2))])
    assert choose_seats(topology).cpus == [0, 2, 4, 6, 1, 3, 5, 7]
    assert threads_by_node(choose_seats(topology, cpus=[1, 2, 3])) == {0: 1, 1: 2}


def test_neighbouring_siblings_and_an_offline_cpu(tmp_path):
    assert choose_seats(machine(tmp_path, [(0, [0, 2, 4])], sibling=1, offline=[2])).cpus == [0, 3, 4]


def test_a_node_without_memory_uses_the_nearest(tmp_path):
    topology = machine(tmp_path, consecutive([2], [2, 2]), without_memory=[2])
    assert [node.memory_node for node in choose_seats(topology).nodes] == [0, 1, 1]
    with pytest.raises(ValueError, match=r"memory_node must be a node with memory \(0-1\), got 2"):
        choose_seats(topology, memory_node=2)


def test_a_cpuset_limits_the_memory_nodes(tmp_path):
    topology = machine(tmp_path, consecutive([2, 2]), files={"proc/self/status": "Mems_allowed_list:\t1"})
    assert [node.memory_node for node in choose_seats(topology).nodes] == [1, 1]


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, [5, 6]),
        ({"sys/fs/cgroup/cpu.max": "150000 100000"}, [5]),
        ({"sys/fs/cgroup/cpu.max": "20000 100000"}, [5]),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, [5, 6, 7, 8]),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "3 1",
                "sys/fs/cgroup/a/b/cpu.max": "9 1",
            },
            [5, 6, 7],
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 200000,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            },
            [5, 6],
        ),
    ],
)
def test_a_container(tmp_path, files, cpus):
    topology = machine(
        tmp_path, consecutive([64], [64]), sibling=128, allowed=parse_list("5-8,133-136"), files=files
    )
    assert len(topology.cores) == 4
    assert choose_seats(topology).cpus == cpus


def test_no_sysfs(tmp_path):
    topology = read_topology(tmp_path, [2, 3, 9])
    assert not topology.numa
    assert threads_by_node(choose_seats(topology)) == {0: 3}
    assert Counter(choose_seats(topology, 7).cpus) == {2: 3, 3: 2, 9: 2}


@pytest.mark.parametrize("text", ["1-", "3-1", "a", "0-99999999999", "-1", "1 2"])
def test_a_bad_list(text):
    with pytest.raises(ValueError, match="not a number or a range"):
        parse_list(text)


def test_room_counts_the_page_cache_and_the_cgroup(tmp_path):
    meminfo = "Node 1 MemTotal: 1000000 kB\nNode 1 MemFree: 100000 kB\nNode 1 Inactive(file): 400000 kB"
    write(tmp_path, {"sys/devices/system/node/node1/meminfo": meminfo})
    require_room({1: 400_000_000}, "weights", tmp_path)
    with pytest.raises(MemoryError, match=r"600\.0 MB, but node 1 has room for 48"):
        require_room({1: 600_000_000}, "weights", tmp_path)
    write(tmp_path, {"sys/fs/cgroup/memory.max": 500_000_000, "sys/fs/cgroup/memory.current": 200_000_000})
    with pytest.raises(MemoryError, match="this process has room for 28"):
        require_room({1: 400_000_000}, "weights", tmp_path)
    write(tmp_path, {"sys/fs/cgroup/memory.high": 400_000_000})
    with pytest.raises(MemoryError, match="this process has room for 18"):
        require_room({1: 200_000_000}, "weights", tmp_path)


def test_swap_is_no_room(tmp_path):
    write(tmp_path, {"proc/meminfo": "MemAvailable: 100000 kB\nSwapFree: 9000000 kB"})
    with pytest.raises(MemoryError, match="this process has room for 85"):
        require_room({-1: 200_000_000}, "weights", tmp_path)


@pytest.mark.parametrize(
    ("ranks", "want"),
    [
        (6, ["0-42", "43-85", "86-127", "128-170", "171-213", "214-255"]),
        (2, ["0-127", "128-255"]),
        (1, ["0-255"]),
        (12, ["0-20", "21-42", "43-63"]),
    ],
)
def test_a_rank_gets_whole_clusters(tmp_path, ranks, want):
    topology = machine(tmp_path, consecutive([43, 43, 42], [43, 43, 42]))
    assert [
        spans(core.cpus[0] for core in cores_of_rank(topology, rank, ranks)) for rank in range(len(want))
    ] == want


def test_cgroup_version_1_counts_its_childrens_page_cache(tmp_path):
    files = {
        "limit_in_bytes": 10**9,
        "usage_in_bytes": 10**9,
        "stat": "active_file 0\ntotal_active_file 900000000",
    }
    write(tmp_path, {"proc/self/cgroup": "3:memory:/job/step"})
    write(tmp_path / "sys/fs/cgroup/memory/job", {f"memory.{name}": text for name, text in files.items()})
    with pytest.raises(MemoryError, match="has room for 883"):
        require_room({-1: 10**9}, "weights", tmp_path)
