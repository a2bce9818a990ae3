"""Drives the dashboard in Chromium while a tenant is busy.

The arguments after the port are the admin port's URL, its token, and the password of `shop`.
"""

import os
import shutil
import sys
import threading
from collections.abc import Callable

from pymemcache.client.base import Client
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from common import HOST, MANY, PORT, TIMEOUT_S, expect

URL, TOKEN, PASSWORD = sys.argv[2:5]
done = threading.Event()


def keep_busy() -> None:
    client = Client((HOST, PORT), timeout=TIMEOUT_S, default_noreply=False)
    client.set("auth", f"shop {PASSWORD}")
    while not done.wait(0.01):
        client.set("key", b"value")
        client.get_many(["key", *list(MANY)[:3]])


options = webdriver.ChromeOptions()
options.binary_location = shutil.which("chromium") or ""
for flag in ("--headless", "--disable-background-networking", "--disable-component-update"):
    options.add_argument(flag)
if os.geteuid() == 0:
    # Chromium refuses to run as root with its sandbox.
    options.add_argument("--no-sandbox")
options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
service = webdriver.ChromeService(shutil.which("chromedriver"))
threading.Thread(target=keep_busy, daemon=True).start()

with webdriver.Chrome(options, service) as browser:

    def texts(selector: str) -> list[str]:
        script = "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent)"
        return list(browser.execute_script(script, selector))

    def wait_for(check: Callable[[], object]) -> None:
        WebDriverWait(browser, TIMEOUT_S).until(lambda _: check())

    browser.get(URL)
    titles = ["Throughput", "Latency of gets", "Hit ratio", "Fill", "Wear", "Memory"]
    wait_for(lambda: texts("figure h2") == titles)
    wait_for(lambda: len(browser.find_elements("css selector", "path[d*=L]")) == 2 * len(titles))
    wait_for(lambda: any(24 <= float(b[:-1]) <= 26 for b in texts("figure b")[4:5] if "%" in b))
    expect(texts("#status")[0].startswith("Serving"), True)
    expect(browser.get_log("browser"), [])
    loaded = browser.execute_script("return performance.getEntriesByType('resource')")
    expect({resource["name"].startswith(URL) for resource in loaded}, {True})

    browser.find_element("id", "token").send_keys("wrong\n")
    wait_for(lambda: texts("#tenant-note") == ["That is not the admin token."])
    expect("shop" in browser.page_source, False)
    browser.find_element("id", "token").send_keys(TOKEN + "\n")
    wait_for(lambda: texts("td:first-child") == ["blog", "shop"])
    browser.find_element("id", "filter").send_keys("sh")
    wait_for(lambda: texts("td:first-child") == ["shop"])
    expect((texts("td")[1].endswith("of 8 MiB"), texts("td")[6]), (True, "1"))
done.set()
