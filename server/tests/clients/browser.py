"""A server of its own, with tenants, and its dashboard in Chromium."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from selenium import webdriver

# No other test uses this address, so the ports stay free while the server is down.
HOST = "127.0.0.77"
TOKEN = "a-token-for-tests"
TIMEOUT_S = 60


class Server:
    def __init__(self, program: str, folder: str) -> None:
        self.program, self.folder = program, Path(folder)
        self.port, self.url = "-1", f"http://{HOST}:0"
        self.passwords: dict[str, str] = {}
        self.start()

    def start(self) -> None:
        log = self.folder / "log"
        admin = self.url.removeprefix("http://")
        flags = f"-l {HOST} -p {self.port} --admin {admin} --tenants --device store:256M -t 1"
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [self.program, *flags.split()],
                cwd=self.folder,
                env={"WINDROW_ADMIN_TOKEN": TOKEN},
                stderr=file,
            )
        wait_for(lambda: "ready after" in log.read_text(), log.read_text)
        self.port = re.findall(r"listening on \S+:(\d+)", log.read_text())[0]
        self.url = re.findall(r"the admin port is (\S+)", log.read_text())[0]

    def stop(self, *, cleanly: bool) -> None:
        self.process.terminate() if cleanly else self.process.kill()
        self.process.wait()

    def create(self, name: str) -> None:
        body = json.dumps({"name": name, "quota": "1M"}).encode()
        headers = {"Authorization": f"Bearer {TOKEN}"}
        request = urllib.request.Request(f"{self.url}/v1/tenants", body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request) as answer:
            self.passwords[name] = json.load(answer)["password"]

    @contextmanager
    def client(self, name: str) -> Iterator[Callable[[str], None]]:
        """Gives a function that sends a tenant's requests, in which `|` ends a line."""
        with socket.create_connection((HOST, int(self.port)), TIMEOUT_S) as connection:
            replies = connection.makefile("rb")

            def send(requests: str) -> None:
                connection.sendall(f"{requests}mn|".replace("|", "\r\n").encode())
                while (line := replies.readline()) != b"MN\r\n":
                    assert line and b"ERROR" not in line, line

            login = f"{name} {self.passwords[name]}"
            send(f"set auth 0 0 {len(login)}|{login}|set n 0 0 1|0|")
            yield send
            replies.close()

    @contextmanager
    def traffic(self, name: str, requests: str, period_s: float) -> Iterator[None]:
        done = threading.Event()

        def repeat(send: Callable[[str], None]) -> None:
            due = time.monotonic()
            while not done.wait(due - time.monotonic()):
                send(requests)
                due += period_s

        with self.client(name) as send:
            thread = threading.Thread(target=repeat, args=[send])
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()


def wait_for(check: Callable[[], object], explain: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not check():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)


class Page(webdriver.Chrome):
    def __init__(self) -> None:
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium") or ""
        for flag in ("headless", "disable-background-networking", "disable-component-update"):
            options.add_argument(f"--{flag}")
        options.add_argument("--window-size=1280,1400")
        if os.geteuid() == 0:
            # Chromium refuses to run as root with its sandbox.
            options.add_argument("--no-sandbox")
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        super().__init__(options, webdriver.ChromeService(shutil.which("chromedriver")))

    def each(self, selector: str, expression: str) -> list[Any]:
        script = f"return [...document.querySelectorAll(arguments[0])].map(one => {expression})"
        return list(self.execute_script(script, selector))

    def texts(self, selector: str) -> list[str]:
        return self.each(selector, "one.textContent")

    def wait_for(self, check: Callable[[], object]) -> None:
        wait_for(check, lambda: self.each("body", "one.innerText"))

    def plot(self, title: str) -> str:
        return f"figure:nth-child({self.texts('figure h2').index(title) + 1})"

    def legend(self, title: str) -> list[str]:
        return self.texts(f"{self.plot(title)} b")

    def strokes(self, title: str, kind: str) -> list[list[tuple[float, float]]]:
        """The points of each unbroken part of a plot's first series."""
        path = self.each(f"{self.plot(title)} {kind}", "one.getAttribute('d')")[0] or ""
        parts = (re.findall(r"([-\d.e]+),([-\d.e]+)", part) for part in path.split("M")[1:])
        return [[(float(x), float(y)) for x, y in part] for part in parts]

    def points(self, title: str) -> list[tuple[float, float]]:
        parts = self.strokes(title, ".line") + self.strokes(title, ".dots")
        return [point for part in parts for point in part]

    def rows(self) -> list[list[str]]:
        return self.each("tbody tr", "[...one.cells].map(cell => cell.textContent)")

    def cell(self, name: str, column: str) -> str:
        cells = (row[self.texts("th").index(column)] for row in self.rows() if row[0] == name)
        return next(cells, "")
