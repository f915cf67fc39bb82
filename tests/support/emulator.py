"""A 512 MB, two-core aarch64 board under QEMU, with no network. Commands reach it over a UART."""

import base64
import json
import shlex
import socket
import subprocess
import textwrap

from support.arm_root import debian_kernel

# Emulation is slow, and the host may be busy. This only guards against a hang.
PATIENCE_S = 1200
BOOT_ARGUMENTS = "root=/dev/nvme0n1 rw rootwait console=ttyAMA0"
INIT_ARGUMENTS = {
    "systemd": "init=/lib/systemd/systemd systemd.unit=multi-user.target systemd.wants=agent.service "
    "systemd.mask=serial-getty@ttyAMA0.service systemd.mask=getty.target",
    # As on a vendor's kernel: no memory cgroup and no pressure readings.
    "busybox": "init=/busybox/init cgroup_disable=memory psi=0",
}


class EmulatedBoard:
    """`uart` is the far end of the board's /dev/ttyS0."""

    def __init__(self, image, init, kernel_arguments=""):
        self.image = image
        self.init = init
        self._kernel_arguments = f"{BOOT_ARGUMENTS} {INIT_ARGUMENTS[init]} {kernel_arguments}"
        self.console_log = image.with_suffix(".log")

    def power_on(self):
        (self.uart, near_uart), (agent, near_agent) = socket.socketpair(), socket.socketpair()
        ports = [near_uart.fileno(), near_agent.fileno()]
        # QEMU 7.2 has no Cortex-A55. The A76 has the same dot-product and FP16 instructions.
        command = f"""
            qemu-system-aarch64 -M virt -cpu cortex-a76 -m 512 -smp 2 -nic none -display none -monitor none
            -kernel '{debian_kernel()}' -append '{self._kernel_arguments}'
            -drive 'file={self.image},format=raw,if=none,id=disk' -device nvme,drive=disk,serial=board
            -serial 'file:{self.console_log}'
            -chardev socket,id=uart,fd={ports[0]} -chardev socket,id=agent,fd={ports[1]}
            -device pci-serial-2x,chardev1=uart,chardev2=agent
        """
        with near_uart, near_agent:
            self._qemu = subprocess.Popen(shlex.split(command), pass_fds=ports, stdin=subprocess.DEVNULL)
        self.uart.settimeout(PATIENCE_S)
        agent.settimeout(PATIENCE_S)
        with agent:
            self._agent = agent.makefile("rwb")
        assert self._agent.readline() == b"ready\n", self.console_log.read_text()

    def cut_power(self):
        self._qemu.kill()
        self._qemu.wait()
        self._agent.close()
        self.uart.close()

    def attempt(self, script, user=None):
        """Runs a shell script, stopping at its first failure. Gives its status and all that it printed."""
        if user:
            script = f"start-stop-daemon -S -p /none -c {user} -x /bin/sh -- -ec {shlex.quote(script)}"
        self._agent.write(base64.b64encode(script.encode()) + b"\n")
        self._agent.flush()
        status, _, output = self._agent.readline().partition(b" ")
        return int(status), base64.b64decode(output).decode(errors="replace").strip()

    def run(self, script, user=None):
        status, output = self.attempt(script, user)
        assert status == 0, f"{script}\n{output}\n{self.daemon_log()}"
        return output

    def app(self, source, user=None):
        """Runs Python that has a connected `client`, and gives the value of its `result`."""
        opening = f"import json, llmuxd\nclient = llmuxd.Client(connect_timeout={PATIENCE_S})\n"
        program = f"{opening}{textwrap.dedent(source)}\nprint(json.dumps(result))"
        return json.loads(self.run(f"python3 -c {shlex.quote(program)}", user))

    def wait_for(self, condition):
        self.run(f"timeout {PATIENCE_S - 60} sh -c {shlex.quote(f'until {condition}; do sleep 2; done')}")

    def daemon_log(self):
        return self.attempt("journalctl -u llmuxd --no-pager" if self.init == "systemd" else "logread")[1]
