"""Two hosts on one machine: network namespaces that reach only each other."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple


class Host(NamedTuple):
    name: str  # of its namespace, and of its end of the link
    address: str

    def prefix(self):
        """Runs a command there. With a /dev/shm of its own, vLLM cannot share memory with the other host."""
        script = f'mount -t tmpfs shm /dev/shm && hostname {self.name} && exec "$@"'
        return [*f"ip netns exec {self.name} unshare --mount --uts --ipc sh -c".split(), script, "-"]

    def variables(self):
        return {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": self.name}

    def received_bytes(self):
        line = ["ip", "netns", "exec", self.name, "cat", f"/sys/class/net/{self.name}/statistics/rx_bytes"]
        return int(subprocess.check_output(line))


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextmanager
def two_hosts():
    """It needs root and iproute2."""
    hosts = [Host(f"ig{os.getpid()}-{number}", f"192.0.2.{number}") for number in (1, 2)]
    first, second = (host.name for host in hosts)
    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host.name)
            stack.callback(ip, "netns", "delete", host.name)
        ip("link", "add", first, "netns", first, "type", "veth", "peer", "name", second, "netns", second)
        for host in hosts:
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", host.name)
            for link in ("lo", host.name):
                ip("-n", host.name, "link", "set", link, "up")
        yield hosts
