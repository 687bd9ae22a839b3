"""A real OpenSSH server on loopback, with its own keys, whose logins land in a throwaway home."""

import contextlib
import getpass
import os
import socket
import subprocess

import psutil

from tests.rig import programs
from tests.rig.home import until

CONFIG = """\
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_ed25519
HostKey {folder}/host_ecdsa
AuthorizedKeysFile {folder}/authorized_keys
Banner {folder}/banner
PidFile none
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
StrictModes no
UseDNS no
UsePAM no
SetEnv {env}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def make_key(path, kind="ed25519", passphrase=""):
    path.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "test", "-f", path], check=True)
    return path


def public(key):
    return key.with_suffix(".pub").read_text().strip()


def fingerprint(key):
    return subprocess.check_output(["ssh-keygen", "-lf", key.with_suffix(".pub")], text=True).split()[1]


class Sshd:
    def __init__(self, home):
        self.home, self.port, self.user = home, free_port(), getpass.getuser()
        self.folder = home.path / "sshd"
        self.folder.mkdir()
        self.key = make_key(self.folder / "user")
        self.new_host_keys()
        self.authorize(public(self.key))
        (self.folder / "banner").write_text("Authorized use only.\n")
        env = " ".join(f'"{name}={value}"' for name, value in home.env.items())
        (self.folder / "config").write_text(CONFIG.format(port=self.port, folder=self.folder, env=env))
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # where it confines its unprivileged half
        self._process = None
        self.start()

    def new_host_keys(self):
        self.host_key = make_key(self.folder / "host_ed25519")
        self.second_host_key = make_key(self.folder / "host_ecdsa", "ecdsa")

    def authorize(self, *lines):
        (self.folder / "authorized_keys").write_text("\n".join([*lines, ""]))

    def known_hosts_line(self):
        return f"[127.0.0.1]:{self.port} {public(self.host_key)}\n"

    def flags(self):
        """For `axiowl node add`, less the host key."""
        return "--host", "127.0.0.1", "--port", self.port, "--ssh-user", self.user, "--key", self.key

    def ssh(self, *command):
        """OpenSSH's own client, with nothing of the real user's."""
        (known := self.folder / "known_hosts").write_text(self.known_hosts_line())
        options = [f"UserKnownHostsFile={known}", "IdentitiesOnly=yes", "BatchMode=yes", "LogLevel=ERROR"]
        login = ["-i", self.key, "-p", str(self.port), f"{self.user}@127.0.0.1"]
        return ["ssh", "-F", "none", *(f"-o{option}" for option in options), *login, *command]

    def start(self):
        command = [programs.locate("sshd"), "-D", "-f", self.folder / "config", "-E", self.folder / "log"]
        self._process = subprocess.Popen(command, env={}, stdin=subprocess.DEVNULL)
        until(lambda: is_listening(self.port), what=self.log)

    def log(self):
        return (self.folder / "log").read_text()

    def sessions(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def cut(self):
        """End every open session at once."""
        for process in self.sessions():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self):
        if self._process.poll() is None:
            psutil.Process(self._process.pid).suspend()
            self.cut()
            self._process.kill()
            self._process.wait()


def open_gate(home, name):
    home.root.mkdir(exist_ok=True)
    (home.root / "config.toml").write_text(f'[remote]\nenabled = true\n\n[node]\nid = "{name}"\n')


def link(laptop, sshd, *flags):
    """`laptop` dials the server's home, which it calls `front`."""
    open_gate(laptop, "laptop")
    open_gate(sshd.home, "box")
    laptop.run("node", "add", "--id", "front", *sshd.flags(), "--host-key", fingerprint(sshd.host_key), *flags)
    laptop.run("node", "verify", "--id", "front")
