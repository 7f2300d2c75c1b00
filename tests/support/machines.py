"""Machines on one network, each of which is a set of namespaces with its own name, addresses and /etc/hosts."""

import contextlib
import os
import pathlib
import shutil
import subprocess
import time

import pytest

from support import environment

NAMES = ("n1", "n2")


class Machine:
    def __init__(self, name, folder, *, is_ubuntu):
        """Ubuntu gives a machine's own name an address on loopback."""
        self.name, self.address, self.folder = name, f"10.77.0.{name[1]}", folder
        addresses = {each: "127.0.1.1" if is_ubuntu and each == name else f"10.77.0.{each[1]}" for each in NAMES}
        hosts = folder / f"{name}.hosts"
        hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{at} {each}\n" for each, at in addresses.items()))
        script = 'hostname "$0" && mount --bind "$1" /etc/hosts && echo ready && exec cat'
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, name, hosts]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._started = []

    def _entering(self, command):
        return ["nsenter", "-t", str(self.holder.pid), "-n", "-u", "-m", f"--wdns={self.folder}", *map(str, command)]

    def _environment(self, extra):
        return {name: value for name, value in environment(**extra).items() if name != "GLOO_SOCKET_IFNAME"}

    def run(self, *command, **env):
        done = subprocess.run(self._entering(command), capture_output=True, text=True, env=self._environment(env))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *command, **env):
        with (self.folder / f"{self.name}.log").open("a") as log:
            process = subprocess.Popen(self._entering(command), stdout=log, stderr=log, env=self._environment(env))
        self._started.append(process)
        return process

    def log(self):
        return (self.folder / f"{self.name}.log").read_text()[-5000:]

    def path(self, path):
        """Give a path by which another machine sees what this one has mounted."""
        return pathlib.Path(f"/proc/{self.holder.pid}/root{path}")

    def kill_all(self):
        """Kill whatever is in this machine's network, whoever started it."""
        import psutil

        killed = []
        with contextlib.suppress(OSError):
            network = os.readlink(f"/proc/{self.holder.pid}/ns/net")
            assert network != os.readlink("/proc/self/ns/net")
            for process in psutil.process_iter():
                with contextlib.suppress(OSError, psutil.Error):
                    if process.pid != self.holder.pid and os.readlink(f"/proc/{process.pid}/ns/net") == network:
                        process.kill()
                        killed.append(process)
        for process in self._started:
            process.wait()
        if killed:  # one of which may just have started another
            time.sleep(0.1)
            self.kill_all()

    def switch_off(self):
        self.kill_all()
        self.holder.kill()
        self.holder.communicate()


@contextlib.contextmanager
def two_machines(folder, *, is_ubuntu=False):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip, to make namespaces")
    first, second = machines = [Machine(name, folder, is_ubuntu=is_ubuntu) for name in NAMES]
    try:
        if not all(machine.holder.stdout.readline() for machine in machines):
            pytest.skip("may not make namespaces")
        first.run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second.holder.pid)
        for machine in machines:
            machine.run("ip", "addr", "add", f"{machine.address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                machine.run("ip", "link", "set", interface, "up")
        yield machines
    finally:
        for machine in machines:
            machine.switch_off()
