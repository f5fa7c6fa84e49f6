"""A throwaway PostgreSQL and PgBouncer on loopback, from the system's packages."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

# Neither program runs as root.
OWNER = "nobody" if os.geteuid() == 0 else None
PASSWORD = "s3cret-pw"


def find_program(name):
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    def __init__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="budgetguard-pg-")), free_port()
        self._databases, self._bouncer = itertools.count(), None
        if OWNER:
            shutil.chown(self.folder, OWNER)
        (self.folder / "password").write_text(PASSWORD)
        self._run(
            "initdb", "-D", "data", "-U", "app", "-A", "md5", "--pwfile=password", "-E", "UTF8", "--no-sync"
        )
        self.start()

    def start(self):
        options = f"-p {self.port} -k '' -c listen_addresses=127.0.0.1 -c max_connections=200"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self):
        """As a crash would: with no checkpoint and no goodbye."""
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def url(self, database="postgres", port=None):
        return f"postgresql://app:{PASSWORD}@127.0.0.1:{port or self.port}/{database}"

    def new_database(self):
        name = f"ledger{next(self._databases)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def through_pgbouncer(self, url):
        port = free_port()
        (self.folder / "users").write_text(f'"app" "{PASSWORD}"\n')
        (self.folder / "bouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        command = [find_program("pgbouncer"), "-q", "bouncer.ini"]
        self._bouncer = subprocess.Popen(command, cwd=self.folder, user=OWNER)
        for _ in range(100):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        return self.url(url.rpartition("/")[2], port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._bouncer:
            self._bouncer.kill()
            self._bouncer.wait()
        if (self.folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [find_program(program), *arguments]
        subprocess.run(command, cwd=self.folder, user=OWNER, check=True, stdout=subprocess.DEVNULL)
