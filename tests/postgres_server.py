"""A PostgreSQL server of its own, on loopback, for the tests and benchmarks."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from longplay.experiments.demo.load_generator import find_free_port


def find_postgres_bin_directory():
    """The directory of initdb and pg_ctl: on the PATH, or where Debian puts them. None if there is none."""
    pg_ctl = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return pg_ctl and Path(pg_ctl).parent


def find_pgbouncer():
    """Debian installs it outside an ordinary user's PATH."""
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class PostgresServer:
    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp())
        self.port = find_free_port()
        self.database_count = 0
        self.os_user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self.os_user:
            shutil.chown(self.directory, self.os_user)
        self._run_program("initdb", "--auth=trust", "--username=longplay", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def _run_program(self, program, *arguments):
        command = [find_postgres_bin_directory() / program, "-D", self.directory / "data", *arguments]
        subprocess.run(command, check=True, user=self.os_user, cwd=self.directory, stdout=subprocess.DEVNULL)

    def start(self):
        self._run_program(
            "pg_ctl", "start", "-l", self.directory / "log", "-o", f"-p {self.port} -h 127.0.0.1 -k {self.directory}"
        )

    def stop_immediately(self):
        """It stops at once, and has to recover from its journal."""
        self._run_program("pg_ctl", "stop", "-m", "immediate")

    def create_database(self):
        self.database_count += 1
        with psycopg.connect(f"postgresql://longplay@127.0.0.1:{self.port}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE store{self.database_count}")
        return f"postgresql://longplay@127.0.0.1:{self.port}/store{self.database_count}"

    @contextmanager
    def run_pgbouncer(self, database_url):
        """Yields the URL of the same database through PgBouncer, with transaction pooling on two backends."""
        port = find_free_port()
        config = self.directory / "pgbouncer.ini"
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=longplay\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        config.chmod(0o644)
        pooled_url = database_url.replace(f":{self.port}/", f":{port}/")
        with subprocess.Popen([find_pgbouncer(), config], user=self.os_user, stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with suppress(psycopg.OperationalError), psycopg.connect(pooled_url):
                        break
                    time.sleep(0.02)
                yield pooled_url
            finally:
                process.kill()

    def __exit__(self, *_):
        self.stop_immediately()
        shutil.rmtree(self.directory)
